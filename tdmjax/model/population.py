"""A population PK model, split into what covariates decide and what random effects decide."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from tdmjax.errors import InputError
from tdmjax.model.program import Program
from tdmjax.model.structure import Structure
from tdmjax.units import DrugUnits
from tdmjax.vocabulary import AS_WRITTEN

_BLOCK = 16_384  # records evaluated at once, so that intermediates stay small and in cache
_NOT_COVARIATES = ("ID", "DV")
_REMEDIES = {
    "FEMALE": "Add SEX as M or F, or FEMALE as 0 or 1",
    "SEX": "Formulas see sex as FEMALE, 0 or 1. Use that in the model",
    "HD": "Add it as 1 on haemodialysis and 0 otherwise",
    "CRCL": "Add the measured creatinine clearance, in the unit that the model file states",
    "PMA": "Add it in weeks: gestational plus postnatal age, or past infancy 40 + 52.18 AGE",
}


@dataclass(frozen=True)
class ResidualError:
    """The SD of a level around its prediction f, in mg/L unless `form` is "log".

    "summed-variances": sqrt(additive^2 + (proportional f)^2). "summed-sds": additive +
    proportional f. "log": ln(level) has SD `log_sd` around ln f. Where the variance is a formula
    that fits none of these, all three SDs are 0 and `form` only tells the scale.
    """

    additive_sd: float
    proportional_sd: float
    log_sd: float
    form: Literal["summed-variances", "summed-sds", "log"]

    @property
    def has_sds(self) -> bool:
        return bool(self.additive_sd or self.proportional_sd or self.log_sd)


class Carried(NamedTuple):
    """What `previous` reads: the `program` gives each input of `keys` for the next record."""

    keys: tuple[str, ...]
    program: Program


class Monitoring(NamedTuple):
    """What is usual for a drug, in mg, mg/L and hours. None where its model does not say.

    Attributes
    ----------
    margin : the error within which a forecast counts as accurate.
    trough : the therapeutic range.
    level : the size of a level, which tells the unit of a column that states none.
    dose, interval, infusion : a regimen. The dose is for each kg of weight.
    """

    margin: float | None = None
    trough: tuple[float, float] | None = None
    level: float | None = None
    dose: float | None = None
    interval: float | None = None
    infusion: float | None = None


class Support(NamedTuple):
    """A discrete prior: `eta` [eta, point], whose mean is 0, and each point's `probability`."""

    eta: np.ndarray
    probability: np.ndarray

    def covariance(self) -> np.ndarray:
        return (self.probability * self.eta) @ self.eta.T


@dataclass(frozen=True, eq=False)
class PopulationModel:
    """A model file, checked and ready to evaluate.

    Attributes
    ----------
    text : the file as written.
    etas : the names of the random effects, including those of variance 0.
    omega, occasion_omega : their covariance between patients and between occasions, [eta, eta].
    support : the prior, if it is discrete. `omega` is then its covariance.
    covariates : the upper-case cohort columns that the formulas need.
    ranges : the model's population, as the lowest and highest covariate in its default unit.
    units : the unit that the formulas want of each covariate that is not standard, if stated.
    term_program : from covariates to terms, the largest sub-expressions that no eta touches.
    thetas : the value of each named population parameter.
    follows_nonmem : whether a control stream's conventions hold, which docs/nonmem.md lists.
    counts_implied_doses : whether a dose that ADDL implies is a record, as it is not to NONMEM.
    models_every_bolus : whether a modelled rate or duration needs no negative RATE to ask for it.
    interaction, laplace : as in NONMEM's $ESTIMATION.
    output_column : the column that tells several measured quantities apart.
    outputs : their names, where the file gives them.
    sampled : the CMT that a level may have; empty if it may have any.
    stays_positive : whether no amount can fall below 0.
    scales : what turns a covariate into the formulas' unit, where a run reads it in another.
    notices : what every result under this model should say of it.
    stream : the control stream that it came from, which has its data rules.
    """

    name: str
    drug: str
    source: str
    population: str
    confirmation: str
    notes: str = field(repr=False)
    text: str = field(repr=False)
    structure: Structure
    etas: tuple[str, ...]
    omega: np.ndarray
    occasion_omega: np.ndarray
    support: Support | None = field(repr=False)
    error: ResidualError
    covariates: tuple[str, ...]
    ranges: Mapping[str, tuple[float, float]]
    units: Mapping[str, str]
    term_program: Program = field(repr=False)
    carried: Carried | None = field(repr=False)
    thetas: Mapping[str, float]
    drug_units: DrugUnits
    monitoring: Monitoring
    follows_nonmem: bool
    counts_implied_doses: bool
    models_every_bolus: bool
    interaction: bool
    laplace: bool
    output_column: str | None
    outputs: tuple[str, ...]
    sampled: tuple[int, ...]
    stays_positive: bool
    scales: Mapping[str, float] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    stream: Any = field(default=None, repr=False)

    @property
    def record_items(self) -> set[str]:
        """What the formulas read of the records, such as AMT."""
        programs = [self.term_program, *(self.carried or ())[1:]]
        items = {name for program in programs for name in program.inputs("record")}
        return items - set(self.carried.keys if self.carried else ())

    @property
    def doses_by_formula(self) -> bool:
        """Whether its equations keep a dose's amount to give it themselves, as Savic's do."""
        return bool(self.structure.equations and self.carried and "AMT" in self.record_items)

    @property
    def has_baseline(self) -> bool:
        """Whether a level can tell of the etas before any dose is given."""
        equations = self.structure.equations
        return bool(equations and equations.initial)

    def evaluate(self, program: Program, columns: Mapping[str, Any]) -> list[Any]:
        """A program that no eta touches. A record item that `columns` lacks is 0."""

        def column(name: str) -> Any:
            return self._in_own_unit(name, columns.get(name, np.float64(0)))

        read = {"number": np.float64, "theta": lambda name: np.float64(self.thetas[name])}
        with np.errstate(all="ignore"):
            return program.run(read | {"covariate": column, "record": column}, np)

    def _in_own_unit(self, name: str, values: Any) -> Any:
        return values * self.scales[name] if name in self.scales else values

    def terms(self, covariates: Mapping[str, np.ndarray], size: int) -> np.ndarray:
        """The terms of `size` records, [term, size], from covariates in their default units.

        A record that lacks any covariate that the model needs has NaN in every term.
        """
        given = {name + AS_WRITTEN: x for name, x in covariates.items()} | dict(covariates)
        read = [*self.term_program.inputs("covariate"), *self.term_program.inputs("record")]
        columns = {
            name: np.broadcast_to(np.asarray(given[name], np.float64), size)
            for name in (*self.covariates, *filter(given.__contains__, read))
        }
        terms = np.empty((len(self.term_program.results), size))
        for start in range(0, size, _BLOCK):
            block = slice(start, start + _BLOCK)
            self._fill(terms[:, block], {name: values[block] for name, values in columns.items()})
        return terms

    def _fill(self, terms: np.ndarray, columns: Mapping[str, np.ndarray]) -> None:
        for row, value in zip(terms, self.evaluate(self.term_program, columns), strict=True):
            row[:] = value
        for name in self.covariates:
            terms[:, np.isnan(columns[name])] = np.nan

    def outside_population(self, covariates: Mapping[str, np.ndarray]) -> np.ndarray:
        """Whether each record has a covariate outside its range. An unknown value is not outside.

        With no covariates at all the answer is a single False, which broadcasts.
        """
        outside = np.zeros(np.broadcast_shapes(*map(np.shape, covariates.values())), bool)
        for name, (low, high) in self.ranges.items():
            if name in covariates:
                values = self._in_own_unit(name, covariates[name])
                outside |= (values < low) | (values > high)
        return outside

    def require(self, columns: Collection[str], source: str) -> None:
        """Raise InputError if the `columns` of `source` lack any that the formulas need."""
        present = {column.upper() for column in columns}
        if problems := [self._lack(name) for name in self.covariates if name not in present]:
            raise InputError.listing(source, problems)

    def _lack(self, name: str) -> str:
        if name in _NOT_COVARIATES:
            return (
                f"column {name}: the model {self.name} uses it, but formulas see only covariates. "
                "Copy it into a column of another name, and use that name in the model."
            )
        return (
            f"column {name.removesuffix(AS_WRITTEN)}: absent, and the model {self.name} needs it. "
            f"{_REMEDIES.get(name, 'Add it')}, or choose another model."
        )
