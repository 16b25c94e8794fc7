"""What a method is given: one patient's history up to a cut-off, and the times to forecast.

In a shape, `...` is empty for one case and is the axis of cases in a batch. Code that only
broadcasts and indexes leading axes serves both. `*step` and `*sample` are the axis of steps or of
samples followed by `...`, or only `...` in the single row that a loop is given. A `stop` is shared
by all the cases of a batch.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int

Parameters = Mapping[str, Any]
"""PK parameters by name. A model with formulas adds its `constants`, the `time`, and the parameters
of any `overlapping` doses.
"""


class Amounts(NamedTuple):
    """Drug (mg) in each compartment, the central one first, and in a closed form's depot."""

    body: tuple[Array, ...]
    depot: Array | None


class Steps(NamedTuple):
    """The dosing history, as `Kinetics.timeline` cuts it. A step of zeros changes nothing.

    Attributes
    ----------
    terms : the model's eta-free terms, from the covariates that hold during the step.
    covariates : those that the method asked for, by the same timing rule.
    bolus, rate, duration : the step's dose in mg, or in mg/h and hours.
    compartment : the CMT that it enters; None where all enter the model's default one.
    modelled : a code of RATE, where the model gives the rate or duration of what is in `bolus`.
    time : hours from the start of the course to that of the step.
    iov_occasion : the occasion, from 0, whose random effects apply.
    dose_terms, dose_iov_occasion : those of the dose's own time, for its dose parameters.
    fixed_rate : whether bioavailability changes the duration rather than the rate.
    unknown_gap : whether the step is a reset at which time restarts, after a gap of unknown length.

    The other fields are those of `Timeline`. One that nothing needs is None, and costs nothing.
    """

    terms: tuple[Float[Array, "*#step"], ...]
    covariates: dict[str, Float[Array, "*#step"]]
    span: Float[Array, "*#step"]
    since: Float[Array, "*#step"]
    bolus: Float[Array, "*#step"]
    rate: Float[Array, "*#step"]
    duration: Float[Array, "*#step"]
    superposed: Bool[Array, "*#step"]
    steady: Bool[Array, "*#step"] | None = None
    compartment: Int[Array, "*#step"] | None = None
    iov_occasion: Int[Array, "*#step"] | None = None
    dose_terms: tuple[Float[Array, "*#step"], ...] | None = None
    dose_iov_occasion: Int[Array, "*#step"] | None = None
    fixed_rate: Bool[Array, "*#step"] | None = None
    opens: Bool[Array, "*#step"] | None = None
    unknown_gap: Bool[Array, "*#step"] | None = None
    modelled: Int[Array, "*#step"] | None = None
    time: Float[Array, "*#step"] | None = None
    overlapping: tuple["Steps", ...] = ()


class Samples(NamedTuple):
    """When blood is drawn, in order of time. Padding comes last.

    Attributes
    ----------
    stop : the number of steps that precede the sample.
    present : False for padding.
    time : hours since the course began.
    terms, covariates, iov_occasion : as in `Steps`, at the sample's own record.
    """

    stop: Int[Array, "*stop"]
    present: Bool[Array, "*sample"]
    time: Float[Array, "*sample"]
    terms: tuple[Float[Array, "*sample"], ...]
    covariates: dict[str, Float[Array, "*sample"]]
    iov_occasion: Int[Array, "*sample"] | None


class LastDose(NamedTuple):
    """The dose before each level: hours `since` it began, mg, hours, and hours from the one before.

    The `interval` of a first dose is infinite. It is `regular` unless the intervals around it
    show that a dose was late, early or missed.
    """

    since: Float[Array, "level ..."]
    amount: Float[Array, "level ..."]
    duration: Float[Array, "level ..."]
    interval: Float[Array, "level ..."]
    to_depot: Bool[Array, "level ..."]
    regular: Bool[Array, "level ..."]


class Levels(NamedTuple):
    """The measured levels up to the cut-off.

    Attributes
    ----------
    value : mg/L, or the limit where censored. It is 1 for padding and for levels not `used`.
    cens : 1 below the limit, -1 above it, otherwise 0. None where no level is censored.
    used : whether the scheme lets the fit see this level.
    weight : what the level counts for: 1, or less for an old one under a half-life.
    occasions_ago : 0 for the occasion before the forecast, 1 for the one before that, and so on.
    variance : that of the typical patient, where a fit is without interaction.
    """

    samples: Samples
    value: Float[Array, "level ..."]
    cens: Float[Array, "level ..."] | None
    used: Bool[Array, "level ..."]
    weight: Float[Array, "level ..."]
    occasions_ago: Int[Array, "level ..."]
    dose: LastDose
    variance: Float[Array, "level ..."] | None = None


class Case(NamedTuple):
    """One patient-occasion pair. It has no field for the levels being forecast.

    Attributes
    ----------
    fold : which part of the cohort the patient is in, for cross-fitting.
    max_unfinished : an iterative method may give up, with `Status.UNFINISHED`, when no more than
        this many cases of the batch still need it. The engine runs those again together.
    carried : what a method's `first_pass` found or, if it is `sequential`, what it left at the
        cut-off of the case before. Otherwise None.
    """

    steps: Steps
    levels: Levels
    targets: Samples
    fold: Int[Array, "..."]
    max_unfinished: Int[Array, ""]
    carried: Any = None


def case_axes(batch: Case) -> Case:
    """The axis of cases in each array of a batch, for `jax.vmap`."""
    axes = jax.tree.map(lambda _: -1, batch)
    levels = axes.levels._replace(samples=axes.levels.samples._replace(stop=None))
    return axes._replace(
        levels=levels, targets=axes.targets._replace(stop=None), max_unfinished=None
    )
