"""Integration nodes: one fixed lattice, stretched over a case's standardised random effects z.

Point i is frac(phi(i) g + shift), where phi reverses the binary digits of i, so that the first 2^m
points are a whole lattice for every m (Hickernell, Hong, L'Ecuyer and Lemieux, 2000). The logit
takes the unit cube to all of space. Its tails are heavier than any posterior's, so the integrand
fades out smoothly at the faces of the cube, and on such integrands a lattice converges fast.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tdmjax.pk.small_algebra import dot, total

BLOCK = 32
"""Nodes simulated at once, which keeps a batch of cases within a CPU's cache."""

MARGIN = 1.8
"""Generous, because the tails of a narrow posterior are often as wide as the prior's."""

_DIGITS = 15
MOST_NODES = 2**_DIGITS
# g = (1, a, a^2, ...). This a came from a search for the smallest worst-case error (the criterion
# P2) over 2 to 8 dimensions and 32 to 32,768 points.
_MULTIPLIER = 9691
_UNIT_SD = np.sqrt(3) / np.pi  # the scale of a logistic whose SD is 1


class Frame(NamedTuple):
    """Where a case's nodes lie: z = centre + root @ x, for logistic x.

    Attributes
    ----------
    free : the axes that are integrated. On the others z is 0.
    """

    centre: Float[Array, " eta"]
    root: Float[Array, "eta eta"]
    free: Bool[Array, " eta"]


def lattice_block(
    frame: Frame, block: Int[Array, ""], margin: float = MARGIN
) -> tuple[Float[Array, "eta node"], Float[Array, " node"]]:
    """One block of nodes z, and the log of each one's prior probability, up to a constant.

    The nodes spread wider than the frame, by a `margin` that the axes share.
    """
    cube = _unit_points(block * BLOCK + jnp.arange(BLOCK), len(frame.free))
    cube = jnp.expand_dims(cube, range(2, 1 + frame.free.ndim))
    free = frame.free[:, None]
    scale = _UNIT_SD + margin / jnp.maximum(total(frame.free.astype(float)), 3)
    x = jnp.where(free, scale * jnp.log(cube / (1 - cube)), 0.0)
    z = frame.centre[:, None] + dot(frame.root.swapaxes(0, 1)[:, :, None], x[:, None])
    log_volume = -total(jnp.where(free, jnp.log(4 * cube * (1 - cube)), 0.0))
    return z, log_volume - dot(z, z) / 2


def _unit_points(index: Int[Array, " node"], dimensions: int) -> Float[Array, "eta node"]:
    place = np.arange(_DIGITS)[:, None]
    mirrored = ((index >> place & 1) * 0.5 ** (place + 1)).sum(axis=0)
    generator = np.array([pow(_MULTIPLIER, axis, MOST_NODES) for axis in range(dimensions)])
    # A third of the way between points at every size, so that none comes close to a face.
    shift = (7 * np.arange(dimensions) ** 2 + 1 / 3) / BLOCK
    return (generator[:, None] * mirrored + shift[:, None]) % 1
