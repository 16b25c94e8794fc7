"""The kinks that an eta on the lag puts in the objective.

A level sees its dose only while the lag is shorter than the time since that dose, and sees a whole
infusion only while it is shorter still. Each such limit is a plane in z. The planes cut z into
*cells* in which the objective is smooth. Newton's method stays in one cell, where its minimum may
lie on a wall, and the search starts once behind each plane.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tdmjax.model.structure import DOSE_PARAMETER_CAP
from tdmjax.pk.case import Case, Steps
from tdmjax.pk.events import by_compartment
from tdmjax.pk.kinetics import TIE_HOURS
from tdmjax.pk.numeric_model import NumericModel, has_likelihood
from tdmjax.pk.simulate import individual_parameters, predicted_level, typical_eta, walk
from tdmjax.pk.small_algebra import dot, solve

# Distances from a plane are in the logarithm of the lag.
_MARGIN = 1e-6
_START_BEHIND = 1e-3
_START_AFTER_ARRIVAL = 0.1
# The curvature that holds a point on a wall.
_STIFFNESS = 1e10
# A plane is left out if the prior term alone is over this there.
_OUT_OF_REACH = 64.0


def has_random_lag(model: NumericModel) -> bool:
    return bool(model.structure.random & {*model.structure.of_doses("ALAG")})


def log_lags(
    model: NumericModel, case: Case
) -> tuple[Float[Array, "level ..."], Float[Array, "level eta ..."]]:
    """ln of the typical lag of the dose before each level, and its derivative in z."""
    zero = typical_eta(model, case)

    def at(z: Array) -> Array:
        multipliers = jnp.exp(model.eta(z))

        def on_step(lag: Array, step: Steps) -> Array:
            own = individual_parameters(model, multipliers, step)
            given = (step.bolus + step.rate > 0) & (step.span > 0)
            given &= True if step.opens is None else step.opens
            return jnp.where(given, by_compartment(own, "ALAG", step.compartment, 0.0, jnp), lag)

        stops = case.levels.samples.stop
        return jnp.log(walk(zero[0], case.steps, stops, None, on_step, lambda x, _: (x, x))[1])

    def along(axis: Array) -> tuple[Array, Array]:
        direction = jnp.broadcast_to(axis.reshape((-1,) + (1,) * (zero.ndim - 1)), zero.shape)
        return jax.jvp(at, (zero,), (direction,))

    typical, jacobian = jax.vmap(along, out_axes=(None, 1))(jnp.eye(len(zero)))
    return typical, jnp.where(jnp.isfinite(typical)[:, None], jacobian, 0.0)


class Kinks(NamedTuple):
    """Distinct planes normal . z = offset, the nearest to zero first. Padding has a zero normal.

    Attributes
    ----------
    margin : how near to its plane a point may come, so that rounding leaves it on its side.
    binding : whether a level would have no likelihood above the plane.
    """

    normal: Float[Array, "plane eta ..."]
    offset: Float[Array, "plane ..."]
    margin: Float[Array, "plane ..."]
    binding: Bool[Array, "plane ..."]

    @property
    def count(self) -> Int[Array, "..."]:  # type: ignore[override]
        return (self.normal != 0).any(axis=1).sum(axis=0, dtype=jnp.int32)

    def height(self, z: Float[Array, "eta ..."]) -> Float[Array, "plane ..."]:
        """How far above each plane `z` lies."""
        return (self.normal * z).sum(axis=1) - self.offset

    def same_cell(self, z: Array, other: Array) -> Bool[Array, "..."]:
        return ((self.height(z) > 0) == (self.height(other) > 0)).all(axis=0)

    def behind(self, plane: Int[Array, "..."], z: Array) -> Array:
        """`z` moved to just behind one plane, as seen from zero."""
        normal = jnp.take_along_axis(self.normal, plane[None, None], 0, mode="clip")[0]
        offset = jnp.take_along_axis(self.offset, plane[None], 0, mode="clip")[0]
        target = offset + jnp.where(offset > 0, _START_BEHIND, -_START_BEHIND)
        return _shifted(z, normal, target - dot(normal, z))

    def feasible(self, z: Array) -> Array:
        """`z` moved below every binding plane, and off any other that it lies on."""

        def moved(z: Array, plane: tuple[Array, ...]) -> tuple[Array, None]:
            normal, offset, margin, binding = plane
            height = dot(normal, z) - offset
            change = jnp.where(jnp.abs(height) < margin, _START_BEHIND, 0.0)
            too_late = binding & (height > -_START_AFTER_ARRIVAL)
            change = jnp.where(too_late, -_START_AFTER_ARRIVAL - height, change)
            return _shifted(z, normal, change), None

        return jax.lax.scan(moved, z, tuple(self))[0]

    def held(self, z: Array, gradient: Array, hessian: Array) -> tuple[Array, Array]:
        """The gradient and Hessian, with a spring on each wall that Newton's step would cross."""
        height = self.height(z)
        on_wall, side = jnp.abs(height) < 2 * self.margin, jnp.sign(height)
        active, held = jnp.zeros_like(on_wall), (gradient, hessian)
        for _ in range(2):  # holding to one wall can turn the step into another
            step = solve(held[1], -held[0])[0]
            active |= on_wall & (side * (self.normal * step).sum(axis=1) < 0)
            spring = (_STIFFNESS * active)[:, None] * self.normal
            held = (
                gradient + (spring * (height - side * self.margin)[:, None]).sum(axis=0),
                hessian + (spring[:, None] * self.normal[:, :, None]).sum(axis=0),
            )
        return held

    def truncated(self, z: Array, step: Array) -> Array:
        """As much of `step` as stays in the cell of `z`. It slides along a wall that `z` is on."""
        height = self.height(z)
        room, outward = jnp.abs(height) - self.margin, -jnp.sign(height)[:, None] * self.normal
        on_wall = room < self.margin
        excess = jnp.where(on_wall, jnp.maximum((outward * step).sum(axis=1) - room, 0), 0.0)
        length = jnp.maximum((outward**2).sum(axis=1), 1e-300)
        step = step - (outward * (excess / length)[:, None]).sum(axis=0)
        approach = (outward * step).sum(axis=1)
        return step * jnp.where(~on_wall & (approach > room), room / approach, 1.0).min(axis=0)


def find_kinks(model: NumericModel, case: Case, flat_coef: Array) -> Kinks:
    """Those of the used levels that are within reach under a prior flattened by `flat_coef`."""
    levels, (typical, jacobian) = case.levels, log_lags(model, case)
    parameters = individual_parameters(model, jnp.ones(len(model.cholesky)), levels.samples)
    undosed = predicted_level(model, model.kinetics.init(levels.value.shape), parameters)
    needs_drug = ~has_likelihood(model, undosed, levels.value)
    needs_drug &= (levels.value > 0) & (True if levels.cens is None else levels.cens != 1)
    first_dose = jnp.isinf(levels.dose.interval)
    binding = jnp.concatenate([needs_drug & first_dose, jnp.zeros_like(needs_drug)])
    hours = jnp.concatenate([levels.dose.since, levels.dose.since - levels.dose.duration])
    typical, normal, used = (jnp.concatenate([x, x]) for x in (typical, jacobian, levels.used))
    offset = jnp.log(hours) - typical
    distance = offset**2 / (normal**2).sum(axis=1)
    wanted = used & jnp.isfinite(distance) & (offset < jnp.log(DOSE_PARAMETER_CAP))
    wanted &= binding | (flat_coef * distance < _OUT_OF_REACH)
    same = (jnp.abs(offset[:, None] - offset) < _MARGIN) & (normal[:, None] == normal).all(axis=2)
    earlier = jnp.tri(len(offset), k=-1, dtype=bool).reshape(same.shape[:2] + (1,) * case.fold.ndim)
    binding = (same & binding & wanted).any(axis=1)
    wanted &= ~(same & earlier & wanted).any(axis=1)
    order = jnp.argsort(jnp.where(wanted, distance, jnp.inf), axis=0)
    margin = _MARGIN + 2 * TIE_HOURS / hours
    columns = (jnp.where(wanted, offset, 1.0), jnp.where(wanted, margin, 0.0), binding & wanted)
    return Kinks(
        jnp.take_along_axis(normal * wanted[:, None], order[:, None], 0),
        *(jnp.take_along_axis(column, order, 0) for column in columns),
    )


def _shifted(z: Array, normal: Array, change: Array) -> Array:
    """The point nearest to `z` at which the logarithm of the lag differs by `change`."""
    return z + normal * change / jnp.maximum(dot(normal, normal), 1e-300)
