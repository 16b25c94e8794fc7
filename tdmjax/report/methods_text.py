"""A methods paragraph, written from the settings that a run really had."""

from collections.abc import Iterator
from itertools import chain

from tdmjax.methods.build import module_of
from tdmjax.registry import FLATTENED, METHODS, REFERENCES, WEIGHTED
from tdmjax.report.selection import display_of, optional
from tdmjax.runner.manifest import Manifest
from tdmjax.runner.result import Result
from tdmjax.wording import grouped_notices, listed

_CENSORED_TARGETS = {
    "omit": "Forecasts of censored levels were not scored.",
    "limit": "Forecasts of censored levels were scored against the limit.",
    "half-limit": "Forecasts of censored levels were scored against half of a lower limit, or "
    "against an upper limit.",
}


def methods_text(result: Result) -> list[str]:
    manifest = result.manifest
    forecasting = (
        [chain(_data(manifest), _design(manifest), _units(result)), _methods(result)]
        if manifest["models"]
        else []
    )
    return [" ".join(sentences) for sentences in (*forecasting, _evaluation(result))]


def _data(manifest: Manifest) -> Iterator[str]:
    """An event table may have been filled in from later values, which no reader can undo."""
    settings = manifest["settings"]
    yield {
        "event table": "The data were a prepared event table, whose covariates were used as given.",
        "hospital tables": "The data were hospital tables, each record at its own time.",
    }[manifest["cohort"]["form"]]
    if settings["skip_invalid"]:
        yield "Any patient with an invalid row was set aside."
    if settings["include"]:
        yield f"A course was included if it met {listed(settings['include'], 50)}."


def _design(manifest: Manifest) -> Iterator[str]:
    settings, models = manifest["settings"], list(manifest["models"])
    plural = "s" if len(models) > 1 else ""
    yield f"Levels were forecast with the population model{plural} {listed(models, 50)}."
    if streams := _models_with(manifest, "nonmem", True):
        yield f"NONMEM's conventions held for {listed(streams, 50)}."
    if output := settings.get("output"):
        yield f"Levels of every output were fitted, and those with {output} were forecast."
    hours = settings["occasion_hours"]
    rule = (
        f"a level more than {hours:g} h after an occasion's first began a new one"
        if hours
        else "each level was an occasion of its own"
    )
    yield f"Where the data did not number the occasions, {rule}."
    history = {"last": "the preceding occasion", "all": "all earlier occasions"}
    yield (
        f"Each occasion after the first was forecast from the levels of "
        f"{history[settings['history']]}, using {listed(settings['levels'], last='or')} levels."
    )
    if settings["levels"] != ["all"]:
        first, last = settings["peak_window"]
        yield (
            f"A peak was drawn {first:g} to {last:g} h after a dose or the end of its infusion, a "
            f"trough at most {settings['trough_window']:g} h before a dose was given or due, and "
            "any other level was mid."
        )
    during = {"updated": "updated as they were recorded", "frozen": "held at the last fitted level"}
    between = {"previous": "earlier", "next": "later"}[settings["covariate_timing"]]
    later = _models_with(manifest, "covariate_timing", "next") if between == "earlier" else []
    exception = f", but the later one for {listed(later, 50)}" if later else ""
    yield (
        f"During the lead time covariates were {during[settings['covariates']]}; between two "
        f"records the {between} value held{exception}."
    )
    if settings["half_life"]:
        yield f"A level's weight halved for every {settings['half_life']:g} h of its age."
    fitted = {"likelihood": "fitted by their likelihood (M3)", "drop": "left out of fits"}
    yield f"Any levels beyond a quantification limit were {fitted[settings['censored']]}."


def _models_with(manifest: Manifest, convention: str, value: object) -> list[str]:
    conventions = manifest.get("conventions", {})
    return [name for name, own in conventions.items() if own[convention] == value]


def _units(result: Result) -> Iterator[str]:
    display = display_of(result)
    units = {"doses": display.dose, "levels": display.level, "times": display.time}
    if undeclared := [name for name, unit in units.items() if not unit]:
        hours = "" if display.time else " Its unit of time was taken for an hour."
        yield f"The {listed(undeclared)} are in the control stream's own units.{hours}"


def _methods(result: Result) -> Iterator[str]:
    manifest, settings = result.manifest, result.manifest["settings"]
    methods = set(result.metrics["method"][result.metrics["n"] > 0])
    yield from (module_of(name).describe(name, manifest) for name in METHODS if name in methods)
    if own := [name for name in settings["methods"] if name not in METHODS]:
        yield f"The study's authors supplied {listed(own)}."
    if {*REFERENCES, FLATTENED, WEIGHTED} & methods:
        term = "included" if settings["objective"] == "likelihood" else "omitted"
        yield f"The MAP objective {term} the logarithm of the residual variance."
        if without := _models_with(manifest, "interaction", False):
            yield f"For {listed(without, 50)} that variance was held at its value for etas of 0."
    left_out = (notice for notice in manifest["notices"] if " is left out, since " in notice)
    for notice in grouped_notices(left_out, manifest["models"]):
        yield f"With {notice.replace(': ', ', ', 1).replace(' is left out', ' was left out', 1)}"
    if settings["average_models"]:
        yield "Models were also averaged, and selected, by the marginal likelihood of past levels."
    if failed := [name for name in METHODS if name in {*settings["methods"]} - methods]:
        yield f"No forecast of {listed(failed, last='or')} could be scored."


def _evaluation(result: Result) -> Iterator[str]:
    settings, versions = result.manifest["settings"], result.manifest["versions"]
    yield (
        "The relative error was 100 (forecast \N{MINUS SIGN} observed) over the mean of the two; "
        "rBias is its mean and rRMSE its root mean square."
    )
    if result.metrics["censored"].any() or settings["censored_targets"] != "omit":
        yield _CENSORED_TARGETS[settings["censored_targets"]]
    if settings["bootstrap"]:
        yield (
            f"95% intervals come from percentiles of {settings['bootstrap']:,} bootstrap "
            f"resamples of patients (seed {settings['seed']}), the same for every method, widened "
            "by Student's t for the effective number of patients."
        )
    if (result.best["candidates"] > 1).any():
        yield "The error of the best fixed setting was estimated by ten-fold cross-validation."
    if len(optional(result, "regression")):
        yield (
            "Methods and schemes were compared by paired differences in error. The errors of one "
            "method were regressed on continuous terms by linear mixed models with a random "
            "intercept for each patient. Both have intervals robust to clustering by patient."
        )
    yield f"The analysis used tdmjax {versions['tdmjax']} with JAX {versions['jax']}."
