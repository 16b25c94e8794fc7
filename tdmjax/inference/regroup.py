"""Further work for the few cases of a batch that need it, without the rest waiting in step."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from tdmjax.pk.case import Case, case_axes

State = TypeVar("State")

_GROUPS = 32


def while_due(
    due: Callable[[State], Bool[Array, "..."]],
    work: Callable[[Case, State], State],
    case: Case,
    state: State,
) -> State:
    """Apply `work` to cases that are `due`, a narrow group at a time, until none is.

    In a batch, every array of `state` ends in the axis of cases.
    """

    def one_group(state: State) -> State:
        if not case.fold.ndim:
            return work(case, state)
        lanes = _first(due(state), max(len(case.fold) // _GROUPS, 8))

        def take(field: Array, axis: int | None = -1) -> Array:
            return field if axis is None else field.at[..., lanes].get(mode="promise_in_bounds")

        done = work(jax.tree.map(take, case, case_axes(case)), jax.tree.map(take, state))
        return jax.tree.map(lambda old, new: old.at[..., lanes].set(new), state, done)

    return lax.while_loop(lambda state: due(state).any(), one_group, state)


def _first(marked: Bool[Array, " case"], count: int) -> Array:
    """The first `count` marked positions. If there are fewer, the very first fills the rest."""
    (found,) = jnp.nonzero(marked, size=count)
    return jnp.maximum(found, found[0])
