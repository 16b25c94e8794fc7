"""The first pass over a cohort, which finds every problem before anything is computed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tdmjax.cohort.cohort import Cohort, courses_at, join_shards
from tdmjax.cohort.covariates import with_sources
from tdmjax.cohort.occasions import parse_criteria
from tdmjax.cohort.packed import Packed
from tdmjax.cohort.read import NO_DOSE, lacks_doses, read_shards, source_name
from tdmjax.engine.compatibility import require_covariates, unsupported_records
from tdmjax.errors import InputError
from tdmjax.model.load import load_model
from tdmjax.model.population import PopulationModel
from tdmjax.settings.commands import CohortSettings, StudySettings
from tdmjax.settings.groups import ReadOptions
from tdmjax.tables.account import Account
from tdmjax.tables.headings import KNOWN_COVARIATES, RENAL_FUNCTION
from tdmjax.units import conversion
from tdmjax.vocabulary import AS_WRITTEN

SAMPLE_PATIENTS = 5000
# A cohort that takes more memory than this is read a second time rather than kept.
_KEPT_BYTES = 2**30
_LISTED_PROBLEMS = 50


@dataclass(frozen=True)
class Survey:
    """A cohort that has been read once and found fit to run.

    Attributes
    ----------
    sample : the `SAMPLE_PATIENTS` patients with the smallest keys, in order of key. It depends on
        neither the order of the file nor its sharding.
    has_rate_codes : whether any RATE is negative.
    """

    source: Any
    options: ReadOptions
    shard_rows: int
    account: Account
    sample: Cohort
    n_shards: int
    kept: list[Packed] | None
    has_rate_codes: bool

    @property
    def name(self) -> str:
        return source_name(self.source)

    def shards(self) -> Iterator[Cohort]:
        if self.kept is not None:
            return map(Packed.unpacked, self.kept)
        return read_shards(
            self.source, self.options, self.account.afresh(), rows_per_shard=self.shard_rows
        )


def load_models(given: Sequence[Any]) -> list[PopulationModel]:
    models = list(_in_shared_units([load_model(model) for model in given]))
    names = [model.name for model in models]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise InputError(f"Two models are named {repeated[0]}. Change `name` in one of the files.")
    return models


def survey(
    source: Any,
    models: Sequence[PopulationModel],
    settings: CohortSettings,
    shard_rows: int,
    also: Iterable[str] = (),
) -> Survey:
    """`also` names covariates that are needed besides those of the models and the settings."""
    account, name, options = account_for(models, settings), source_name(source), settings.reading
    account.needed = with_sources({*(account.needed or ()), *also})
    ranged = (name for model in models for name in model.ranges)
    wanted = [name.removesuffix(AS_WRITTEN) for name in account.needed]
    account.kept = frozenset(
        [*account.needed, *wanted, *settings.covariates_read(), *ranged, *RENAL_FUNCTION]
    )
    account.keeps_indicators = isinstance(settings, StudySettings) and settings.report
    kept: list[Packed] | None = []
    sample: list[Cohort] = []
    problems: list[str] = []
    count = n_shards = 0
    undosed, coded = True, False
    for shard in read_shards(source, options, account, rows_per_shard=shard_rows):
        for model in models:
            require_covariates(shard, model, name)
            found = unsupported_records(shard, model)
            count += len(found)
            listed = found[: max(_LISTED_PROBLEMS - len(problems), 0)]
            problems += [f"row {shard.events['row'].iloc[at]}, {text}" for at, text in listed]
        undosed &= lacks_doses(shard)
        coded |= bool((shard.events["rate"] < 0).any())
        sample = _smallest_keys([*sample, shard])
        n_shards += 1
        if kept is not None:
            kept.append(Packed(shard))
            kept = kept if sum(each.nbytes for each in kept) < _KEPT_BYTES else None
    if problems:
        advice = "`tdmjax.check(cohort, model).problems` in Python lists them all."
        raise InputError.listing(name, problems, count, advice if count > len(problems) else "")
    if undosed:
        raise InputError.listing(name, [". ".join(NO_DOSE)])
    return Survey(
        source, options, shard_rows, account, _joined_by_key(sample), n_shards, kept, coded
    )


def _smallest_keys(parts: list[Cohort]) -> list[Cohort]:
    """A part is thinned only once half of it can go, so that each row is copied little."""
    keys = [part.courses["patient_key"].to_numpy() for part in parts]
    distinct = np.unique(np.concatenate(keys))
    if len(distinct) <= SAMPLE_PATIENTS:
        return parts
    wanted = [key <= distinct[SAMPLE_PATIENTS - 1] for key in keys]
    return [
        part if mask.mean() > 0.5 else courses_at(part, np.flatnonzero(mask))
        for part, mask in zip(parts, wanted, strict=True)
        if mask.any()
    ]


def _joined_by_key(parts: list[Cohort]) -> Cohort:
    joined = join_shards(parts)
    ordered = joined.courses.sort_values(["patient_key", "id"])
    first = ordered.index[ordered["patient_key"].rank(method="dense") <= SAMPLE_PATIENTS]
    return courses_at(joined, first.to_numpy())


def account_for(models: Sequence[PopulationModel], *settings: CohortSettings) -> Account:
    """An empty account that knows which covariates will be used, and in what units.

    With no model, any covariate that the library knows may be needed.
    """
    names = {name for model in models for name in model.covariates}
    names |= set() if models else set(KNOWN_COVARIATES)
    # Under a control stream, no column is refused for its size merely because a method may use it.
    are_streams = bool(models) and all(model.follows_nonmem for model in models)
    for each in settings:
        names |= each.covariates_read() - (each.covariates_of_methods() if are_streams else set())
        names |= {x.name for x in parse_criteria(each.reading.include)}
    account = Account(needed=with_sources(names), wanted_units=_units(models))
    account.must_state = frozenset(name for model in models for name in model.scales)
    if several := next((model for model in models if model.output_column), None):
        account.outputs, account.output_column = several.outputs, several.output_column
    if own := _with_own_units(models):
        account.drug_units, account.usual_level = own.drug_units, own.monitoring.level
        account.takes_own_units = own.follows_nonmem
    return account


def _with_own_units(models: Sequence[PopulationModel]) -> PopulationModel | None:
    """The model that decides the unit of a column that states none."""
    streams = {model.drug_units: model for model in models if model.follows_nonmem}
    if len({(x.milligrams, x.milligrams_per_litre, x.hours) for x in streams}) > 1:
        first, second = (model.name for model in list(streams.values())[:2])
        raise InputError(f"The streams {first} and {second} differ in their units. Run them apart.")
    others = (model for model in models if model.drug_units.milligrams_per_litre != 1)
    return next(iter(streams.values()), None) or next(others, None)


def _in_shared_units(models: Sequence[PopulationModel]) -> Iterator[PopulationModel]:
    """A column is read once, in the unit of the first model that uses it. The others scale it."""
    shared: dict[str, str] = {}
    for model in models:
        scales: dict[str, float] = {}
        for name in model.units.keys() & set(model.covariates):
            unit = model.units[name]
            scale = conversion(shared.setdefault(name, unit), unit)
            if scale is None:
                raise InputError(
                    f"The model {model.name} wants {name} in {unit}, another in {shared[name]}. "
                    "State one unit in both files, and convert it in the formulas."
                )
            scales |= {} if scale == 1 else {name: scale}
        yield replace(model, scales=scales) if scales else model


def _units(models: Sequence[PopulationModel]) -> dict[str, str]:
    stated = {name: unit for model in models for name, unit in model.units.items()}
    used = ((x, name) for x in reversed(models) for name in x.covariates if name in x.units)
    return stated | {name: model.units[name] for model, name in used}
