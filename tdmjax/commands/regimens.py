"""The `regimens` command."""

from typing import Unpack, cast

from tdmjax.cohort.read import CohortArgument
from tdmjax.commands import with_keywords
from tdmjax.engine.cases import forecast_cases, open_courses
from tdmjax.errors import InputError
from tdmjax.methods.build import refusal
from tdmjax.methods.kalman import Kalman, KalmanLearner
from tdmjax.model.load import ModelArgument
from tdmjax.model.population import PopulationModel
from tdmjax.progress import Progress
from tdmjax.regimen.exposure import KalmanStates, PosteriorStates, StateModel
from tdmjax.regimen.job import RegimensJob
from tdmjax.regimen.summary import last_weights
from tdmjax.registry import KALMAN
from tdmjax.runner.jobs import ModelMethods
from tdmjax.runner.manifest import Conclusions, nested
from tdmjax.runner.result import Result
from tdmjax.runner.run import Run, prepare_methods, running, training_record
from tdmjax.runner.survey import load_models
from tdmjax.settings.commands import RegimenSettings, settings_for
from tdmjax.settings.groups import MOST_CANDIDATES, RESEARCH_ONLY, RegimenOptions
from tdmjax.settings.keywords import RegimenKeywords

_VANCOMYCIN = {
    "doses": (5.0, 7.5, 10.0, 12.5, 15.0, 17.5, 20.0),
    "intervals": (6.0, 8.0, 12.0, 24.0),
    "infusion_hours": (1.0,),
}
_AUC24 = (400.0, 600.0)
_NODES = 2048
# Rows of a shard, times rows of the result for each course. It keeps a shard's tables small.
_SHARD_CELLS = 5_000_000


@with_keywords(RegimenSettings)
def regimens(
    cohort: CohortArgument,
    model: ModelArgument | None = None,
    *,
    progress: Progress | bool | None = None,
    **options: Unpack[RegimenKeywords],
) -> Result:
    """Peak, trough and AUC24 under candidate regimens. A research tool, not dosing advice.

    Returns
    -------
    Result
        With the tables `regimens`, which has a row for each course and candidate at steady state
        and on each day, and `best`, which has one for each course.
    """
    source, asked = settings_for(RegimenSettings, cohort, {"model": model, **options})
    (chosen,) = load_models(asked.model)
    settings = _completed(asked, chosen)
    candidates = settings.candidates
    notices = _notices(asked.candidates, candidates, chosen)
    with running("regimens", source, settings, progress) as run:
        has_weight = (last_weights(run.sample(open_courses)) > 0).any()
        if candidates.dose_unit == "mg/kg" and not has_weight:
            raise InputError(
                f"{run.survey.name} has no WT, which doses in mg/kg need. "
                "Add it, or give --doses in mg."
            )
        states, entries = _state_model(run, chosen)
        job = RegimensJob(
            chosen, states, _in_milligrams_per_litre(candidates, chosen), run.settings.cases
        )
        finished = run.compute(job)
        notices += [notice for entry in entries for notice in entry.notices]
        found: Conclusions = {"notices": notices, "counts": nested(finished.counts)}
        return run.conclude(finished.parts, training_record(entries) | found)


def _state_model(
    run: Run[RegimenSettings], model: PopulationModel
) -> tuple[StateModel, list[ModelMethods]]:
    if run.settings.candidates.method != KALMAN:
        many = len(model.etas) > 2 or model.occasion_omega.any()
        return PosteriorStates(model.support, _NODES * (4 if many else 1)), []
    sample = forecast_cases(run.survey.sample, run.settings.cases)
    entry = prepare_methods(run, model, sample, only=KalmanLearner(run.settings.kalman))
    return KalmanStates(cast(Kalman, entry.methods[0]), _NODES), [entry]


def _completed(settings: RegimenSettings, model: PopulationModel) -> RegimenSettings:
    """With the defaults that depend on the model."""
    asked = settings.candidates
    route = asked.route or ("oral" if model.structure.oral else "iv")
    usual = _VANCOMYCIN if _is_vancomycin(model) else {}
    if model.monitoring.infusion is not None:
        usual = usual | {"infusion_hours": (model.monitoring.infusion,)}
    usual = {"infusion_hours": (0.0,)} if route == "oral" else usual
    lists = {name: getattr(asked, name) or usual.get(name, ()) for name in _VANCOMYCIN}
    filled = asked.model_copy(
        update={name: tuple(sorted(set(values))) for name, values in lists.items()}
        | {"route": route, "dose_unit": asked.dose_unit or ("mg" if asked.doses else "mg/kg")}
        | ({} if asked.targets else _usual_target(model))
    )
    if problems := _candidate_problems(filled, model) + _unusable_options(settings, model):
        raise InputError.listing("The list of settings", problems)
    rows = len(filled.schedules) * len(filled.doses) * (filled.days + 1)
    shard_rows = settings.sharding.shard_rows or min(_SHARD_CELLS // rows, 100_000)
    sharding = settings.sharding.model_copy(update={"shard_rows": shard_rows})
    return settings.model_copy(update={"candidates": filled, "sharding": sharding})


def _usual_target(model: PopulationModel) -> dict[str, tuple[float, ...]]:
    """In the model's unit, as a user would give it."""
    if (trough := model.monitoring.trough) is None:
        return {"target_auc24": _AUC24}
    unit = model.drug_units.milligrams_per_litre
    return {"target_trough": tuple(float(f"{end / unit:.12g}") for end in trough)}


def _in_milligrams_per_litre(candidates: RegimenOptions, model: PopulationModel) -> RegimenOptions:
    unit = model.drug_units.milligrams_per_litre
    windows = {
        f"target_{x}": (low * unit, high * unit) for x, (low, high) in candidates.targets.items()
    }
    return candidates.model_copy(update=windows)


def _is_vancomycin(model: PopulationModel) -> bool:
    return model.drug.strip().lower() == "vancomycin"


def _candidate_problems(filled: RegimenOptions, model: PopulationModel) -> list[str]:
    route = "oral " if filled.route == "oral" else ""
    examples = {"doses": "250,500", "intervals": "12,24", "infusion_hours": "0.5 (0 is a bolus)"}
    missing = [
        f"{name}: required, because the default is for intravenous vancomycin, and the model "
        f"{model.name} is for {route}{model.drug or 'an unnamed drug'}"
        f". Give them, as in --{name.replace('_', '-')} {example}."
        for name, example in examples.items()
        if not getattr(filled, name)
    ]
    count = len(filled.schedules) * len(filled.doses)
    checks = {
        "infusion_hours: each is longer than every interval. Shorten one.": not (count or missing),
        f"doses, intervals and infusion_hours: they make {count:,} candidates, and the limit is "
        f"{MOST_CANDIDATES:,}. Give fewer.": count > MOST_CANDIDATES,
    }
    return missing + [problem for problem, found in checks.items() if found]


def _unusable_options(settings: RegimenSettings, model: PopulationModel) -> list[str]:
    asked = settings.candidates
    of_records = sorted(model.record_items & {"AMT", "RATE", "DUR", "II", "EVID"})
    reason = refusal(asked.method, model)
    of_filter = sorted(settings.kalman.model_fields_set | settings.model_fields_set & {"trained"})
    checks = {
        f"model: {model.name} reads {' and '.join(of_records)} from a dose's record, which a "
        "candidate dose does not have. Choose another model.": of_records,
        f"model: {model.name} takes the time from each record, and a regimen has none. Use T in "
        "$DES, or TIME in a model file.": "RECORD_TIME" in model.record_items and not of_records,
        f"method: kalman cannot run under {model.name}, since {reason}. Use posterior.": reason,
        f"route: the model {model.name} has no depot (no KA). Use iv.": (
            asked.route == "oral" and not model.structure.oral
        ),
        "dose_unit: the default doses are in mg/kg. Give --doses as well.": (
            asked.dose_unit == "mg" and not asked.doses
        ),
        f"{', '.join(of_filter)}: only the filter uses this. Add --method kalman.": (
            of_filter and asked.method != KALMAN
        ),
        "half_life: kalman forgets by its process variance instead. Remove it.": (
            settings.cases.half_life and asked.method == KALMAN
        ),
    }
    return [problem for problem, found in checks.items() if found]


def _notices(asked: RegimenOptions, filled: RegimenOptions, model: PopulationModel) -> list[str]:
    unfit = len(filled.intervals) * len(filled.infusion_hours) - len(filled.schedules)
    notices = {
        f"{RESEARCH_ONLY} The best candidate is only the likeliest, of those tried and if the "
        "model is right, to meet the target.": True,
        f"The default target, AUC24 400 to 600, is vancomycin's, and {model.name} is not a model "
        "of vancomycin. Give your own with --target-auc24, --target-trough or --target-peak.": not (
            asked.targets or _is_vancomycin(model) or model.monitoring.trough
        ),
        f"{unfit * len(filled.doses):,} candidates are left out, because their infusion would "
        "outlast their interval.": unfit,
    }
    return [notice for notice, applies in notices.items() if applies]
