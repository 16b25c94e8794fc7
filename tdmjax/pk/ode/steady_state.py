"""The amounts that one dosing interval leaves as it finds them.

Merely repeating the interval would take thousands of cycles under slow elimination. A mode that
decays by exp(-x) in a cycle has 1 / (exp(x) - 1) times its last change still to come, and that is
added after each cycle. It is taken as 1 / (x (1 + x / 2)), with -x the Jacobian times the interval,
which only sets how fast the same fixed point is reached.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tdmjax.pk.ode.rosenbrock import Sparse, Vector, factorized, solved

MOST_CYCLES = 100
MOST_ACCUMULATION = 1e4
"""Past so many cycles, or so many times what the first one added, there is no steady state."""

# The derivatives settle later than the amounts, so even a coarse solver goes this far.
_SETTLED = 1e-5
# No cycle moves an amount by more than these shares of itself.
_MOST_GAIN, _MOST_LOSS = 3.0, 0.7


class _Cycle(NamedTuple):
    """`first` is the largest change of the first cycle, and `last` what was to come after the last.

    `trust` multiplies what is to come. It falls where a Jacobian at the interval's end overshoots.
    """

    number: Array
    y: Vector
    first: Array
    last: Vector
    trust: Array
    running: Array


def repeated(
    solve: Callable[[Vector, Array, Array], Vector],
    jacobian: Callable[[Vector], Sparse],
    start: Vector,
    span: Array,
    steady: Array,
    tolerance: float,
) -> Vector:
    """`solve` once or, where it is `steady`, to its fixed point; NaN if there is none."""

    def cycle(old: _Cycle) -> _Cycle:
        new = solve(old.y, span, old.running)
        change = [a - b for a, b in zip(new, old.y, strict=True)]
        to_come = _to_come(lax.stop_gradient(jacobian(new)), change, span)
        sizes = [jnp.abs(x) + 1e-4 * _largest(new) + 1e-30 for x in lax.stop_gradient(new)]
        moved, now, last = (
            [x / size for x, size in zip(values, sizes, strict=True)]
            for values in lax.stop_gradient((change, to_come, old.last))
        )
        left = sum(a * b for a, b in zip(now, last, strict=True)) / (
            sum(x * x for x in last) + 1e-300
        )
        trust = jnp.clip(old.trust / jnp.clip(1 - left, 2 / 3, 3), 0.05, 10)
        gained = _largest([a - b for a, b in zip(new, start, strict=True)])
        first = jnp.where(old.number == 0, gained, old.first)
        has_none = gained > MOST_ACCUMULATION * first + 1e-30
        # A solver's steps can flip between two cycles, which leaves a trace that never settles.
        wanted = min(tolerance / 3, _SETTLED) * (1 + jnp.maximum(old.number - 20, 0))
        settled = (old.number > 0) & (_largest(moved) + trust * _largest(now) < wanted)
        running = old.running & steady & ~(settled | has_none | jnp.isnan(gained))
        reach = reduce(jnp.maximum, [jnp.maximum(x / _MOST_GAIN, -x / _MOST_LOSS) for x in now])
        share = jnp.minimum(trust, 1 / (reach + 1e-300))
        y = [jnp.where(running, a + share * b, a) for a, b in zip(new, to_come, strict=True)]
        y = [jnp.where(has_none, jnp.nan, x) for x in y]
        whole = [jnp.where(share == trust, x, 0.0) for x in lax.stop_gradient(to_come)]
        return _Cycle(old.number + 1, y, first, whole, trust, running)

    zero = jnp.zeros_like(start[0])
    begun = _Cycle(jnp.int32(0), start, zero, [zero] * len(start), zero + 1, zero == 0)
    end = lax.while_loop(lambda x: x.running.any() & (x.number < MOST_CYCLES), cycle, begun)
    return [jnp.where(end.running, jnp.nan, x) for x in end.y]


def _largest(values: Vector) -> Array:
    return lax.stop_gradient(reduce(jnp.maximum, map(jnp.abs, values)))


def _to_come(jacobian: Sparse, change: Vector, span: Array) -> Vector:
    """A compartment that loses nothing is given a trace of loss, or the solve has no answer."""
    size, rate = len(change), 1 / jnp.maximum(span, 1e-9)
    slow = solved(factorized(jacobian, size, 1e-6 * rate), change)
    return [2 * rate**2 * x for x in solved(factorized(jacobian, size, 2 * rate), slow)]
