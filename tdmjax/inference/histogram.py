"""Weighted concentrations, summed into bins that keep their own mean and variance."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from tdmjax.inference.objective import LOWEST_CONCENTRATION
from tdmjax.inference.quantiles import Atoms

_BINS = 32


class Histogram(NamedTuple):
    """One histogram for each entry of the trailing axes.

    Attributes
    ----------
    sums : of w, w f and w f^2 in each bin, with w the weight and f the concentration.
    middle, spread : of ln f. Bins are narrow there and widen outward, so nothing falls outside.
    """

    sums: Float[Array, "3 bin ..."]
    middle: Float[Array, "..."]
    spread: Float[Array, "..."]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Histogram":
        return cls(jnp.zeros((3, _BINS, *shape)), jnp.zeros(shape), jnp.zeros(shape))

    def add(
        self, weight: Float[Array, "node ..."], level: Float[Array, "node ..."], first: Array
    ) -> "Histogram":
        """With these nodes too. The `first` ones decide where the bins lie."""
        logs = jnp.log(jnp.maximum(level, LOWEST_CONCENTRATION))
        middle, spread = lax.cond(first, lambda: _bulk(logs), lambda: (self.middle, self.spread))
        position = (logs - middle) * lax.rsqrt((logs - middle) ** 2 + 2 * spread**2 + 1e-12)
        chosen = jnp.minimum(((position + 1) * _BINS / 2).astype(jnp.int32), _BINS - 1)
        cell = chosen * middle.size + jnp.arange(middle.size).reshape(middle.shape)
        powers = jnp.stack([weight, weight * level, weight * level**2])
        sums = self.sums.reshape(3, -1).at[:, cell].add(powers, mode="promise_in_bounds")
        return Histogram(sums.reshape(self.sums.shape), middle, spread)

    def atoms(self) -> Atoms:
        weight, first, second = self.sums
        share = weight / weight.sum(axis=0)
        mean, square = (jnp.where(share > 0, power / weight, 1.0) for power in (first, second))
        return Atoms(share, mean, jnp.sqrt(jnp.maximum(square - mean**2, 0.0)))


def _bulk(logs: Float[Array, "node ..."]) -> tuple[Array, Array]:
    """The mean and mean deviation, after pulling in nodes at which next to no drug is left."""
    logs = jnp.maximum(logs, logs.max(axis=0) - 8)
    middle = logs.mean(axis=0)
    return middle, jnp.abs(logs - middle).mean(axis=0)
