"""How often a MAP fit ends at the best minimum, on simulated cases.

    python benchmarks/best_minimum.py [--cases N] [--seed S] [MODEL ...]

Each fit of `tdmjax.study` is compared with a many-start search of an objective that is written
here in NumPy and shares no code with the package's simulator or optimiser. A *miss* is a fit that
fails, or that ends more than 0.001 above the search. The last column is that of `recovery_error`.

That objective knows only infusions into one or two linear compartments. Any other model is compared
with the package's own descent from many starts, in a second table, at the coefficient 1.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import tdmjax
from tdmjax.model.load import library_names, parse_model

FLAT_COEFS = np.array([1, 0.6, 0.3, 0.2, 0.125, 0.02, 0.005])
MARGIN = 0.001
_SCREENED = 600
_STARTS = 10


@dataclass(frozen=True)
class RandomCases:
    """Equal infusions at equal intervals, and one or two levels after the last of them.

    Every array has the axis of cases last. `since` is in hours from the start of that infusion.
    """

    model: tdmjax.PopulationModel
    covariates: pd.DataFrame
    terms: np.ndarray
    amount: np.ndarray
    duration: np.ndarray
    interval: np.ndarray
    doses: np.ndarray
    since: np.ndarray
    drawn: np.ndarray
    observed: np.ndarray

    def take(self, index: np.ndarray) -> "RandomCases":
        arrays = {k: v[..., index] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays)

    def predict(self, z: np.ndarray) -> np.ndarray:
        """Levels [level, case] at the standardised etas `z` [eta, case]."""
        eta = np.linalg.cholesky(self.model.omega) @ z
        levels = np.zeros_like(self.since)
        for rate, height in _exponentials(
            self.model.structure.parameters(self.terms, np.exp(eta), np)
        ):
            built_up = np.expm1(-rate * self.interval * self.doses) / np.expm1(
                -rate * self.interval
            )
            at_end = -np.expm1(-rate * self.duration) / (rate * self.duration) * built_up
            levels += self.amount * height * at_end * np.exp(-rate * (self.since - self.duration))
        return levels

    def data_term(self, z: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            predicted, observed = self.predict(z), self.observed
            sd = _residual_sd(self.model, predicted)
            if self.model.error.form == "log":
                predicted, observed = np.log(predicted), np.log(observed)
            deviance = ((observed - predicted) / sd) ** 2 + 2 * np.log(sd)
        return np.fmin(np.where(self.drawn, deviance, 0).sum(axis=0), 1e100)

    def objective(self, z: np.ndarray, flat_coef: np.ndarray) -> np.ndarray:
        return self.data_term(z) + flat_coef * (z**2).sum(axis=0)


def _exponentials(p: dict[str, np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rates and heights of the concentration after a bolus of 1 mg."""
    k10 = p["CL"] / p["V"]
    if "Q" not in p:
        return [(k10, 1 / p["V"])]
    k12, k21 = p["Q"] / p["V"], p["Q"] / p["V2"]
    gap = np.sqrt((k10 + k12 + k21) ** 2 - 4 * k10 * k21)
    alpha = (k10 + k12 + k21 + gap) / 2
    beta = k10 * k21 / alpha
    return [(alpha, (alpha - k21) / gap / p["V"]), (beta, (k21 - beta) / gap / p["V"])]


def _residual_sd(model: tdmjax.PopulationModel, predicted: np.ndarray) -> np.ndarray:
    error = model.error
    if error.form == "log":
        return np.full_like(predicted, error.log_sd)
    combine = np.add if error.form == "summed-sds" else np.hypot
    return combine(error.additive_sd, error.proportional_sd * predicted)


def random_cases(model: tdmjax.PopulationModel, size: int, seed: int) -> RandomCases:
    """A third each have a peak and a trough, a trough, and a level at any time.

    The etas of a quarter are twice as wide as the model says, as in a cohort that it suits badly.
    """
    rng = np.random.default_rng(seed)
    population = model.name if model.name in library_names() else "thomson2009"
    first = tdmjax.simulate(size, seed=seed, model=population).groupby("ID", sort=False).first()
    first["FEMALE"] = (first["SEX"] == "F").astype(float)
    covariates = first[list(model.covariates)].reset_index(drop=True)
    duration, interval = rng.choice([0.5, 1, 2], size), rng.choice([6, 8, 12, 24], size)
    design = rng.integers(3, size=size)
    last = np.where(
        design == 2, rng.uniform(duration, interval), interval - rng.uniform(0, 1, size)
    )
    cases = RandomCases(
        model,
        covariates,
        model.terms(covariates.to_dict("series"), size),
        first["AMT"].to_numpy(),
        duration,
        interval,
        doses=rng.choice([1, 2, 3, 4, 6, 10], size),
        since=np.stack([duration + rng.uniform(0.5, 2, size), last]),
        drawn=np.stack([design == 0, design >= 0]),
        observed=np.ones((2, size)),
    )
    true = cases.predict(rng.normal(size=(len(model.etas), size)) * rng.choice([1, 1, 1, 2], size))
    noise = _residual_sd(model, true) * rng.normal(size=true.shape)
    observed = true * np.exp(noise) if model.error.form == "log" else true + noise
    return replace(cases, observed=np.maximum(observed, 0.1))


def random_model(seed: int, compartments: int, form: str) -> tdmjax.PopulationModel:
    """Variances from 0.01 to 1, a correlation of CL and V, and errors of any usual size."""
    rng = np.random.default_rng(seed)
    typical = {"CL": 0.06, "V": 0.7, "Q": 0.08, "V2": 0.6}
    names = list(typical)[: 2 * compartments]
    variance = {name: 10 ** rng.uniform(-2, 0) for name in names}
    covariance = rng.uniform(-0.3, 0.8) * np.sqrt(variance["CL"] * variance["V"])
    share, floor = rng.uniform(0.08, 0.3), rng.choice([0, 0.5, 3.4])
    mixed = f'proportional_sd = {share}\nadditive_sd = {floor}\nform = "{form}"'
    lines = [
        f'name = "random-{seed}"\n[parameters]',
        *(f'{name} = "{typical[name] * rng.lognormal(0, 0.3)} * WT"' for name in names),
        f'[variances]\n"CL,V" = {covariance}',
        *(f"{name} = {value}" for name, value in variance.items()),
        "[error]",
        f"log_sd = {share}" if form == "log" else mixed,
    ]
    return parse_model("\n".join(lines))


def event_table(cases: RandomCases) -> pd.DataFrame:
    """The cases as a cohort, each with a later level for a study to forecast."""
    last_dose = (cases.doses - 1) * cases.interval
    doses = {"AMT": cases.amount, "DUR": cases.duration, "II": cases.interval}
    each = cases.covariates.rename_axis("ID").reset_index()
    parts = [
        each.assign(TIME=0.0, ADDL=cases.doses - 1, **doses),
        *(
            each.assign(TIME=last_dose + since, DV=observed, OCC=1)[drawn]
            for since, observed, drawn in zip(cases.since, cases.observed, cases.drawn, strict=True)
        ),
        each.assign(TIME=last_dose + 25, DV=1.0, OCC=2),
    ]
    return pd.concat(parts).sort_values(["ID", "TIME"], kind="stable")


def fitted_objectives(cases: RandomCases) -> np.ndarray:
    """The objective [coefficient, case] at tdmjax's etas, as computed here; NaN if it failed."""
    settings = {"methods": ["flattened"], "flat_coefs": FLAT_COEFS, "levels": "all", "bootstrap": 0}
    fits = tdmjax.study(event_table(cases), cases.model, **settings).fits
    eta = fits[[f"eta_{name}" for name in cases.model.etas]].to_numpy().T
    z = np.linalg.solve(np.linalg.cholesky(cases.model.omega), eta)
    values = cases.take(fits["id"].astype(int).to_numpy()).objective(
        z, fits["flat_coef"].to_numpy()
    )
    return values.reshape(len(FLAT_COEFS), -1)


def searched_objectives(cases: RandomCases) -> np.ndarray:
    """The lowest objective [coefficient, case] that descent reaches from ten starts.

    They are zero, the best few of 600 random points at all distances, and some of the others.
    """
    rng, size = np.random.default_rng(0), len(cases.amount)
    points = rng.normal(size=(len(cases.model.etas), _SCREENED))
    points *= np.geomspace(1, 12, _SCREENED) * (np.arange(_SCREENED) > 0)
    data = np.stack([cases.data_term(point[:, None]) for point in points.T])
    case = np.tile(np.arange(size), _STARTS)
    best = []
    for coef in FLAT_COEFS:
        ranked = np.argsort(data + coef * (points**2).sum(axis=0)[:, None], axis=0)
        starts = np.vstack([np.zeros(size, int), ranked[[0, 1, 2, 4, 8, 16, 32, 64, 128]]])
        ends = _descend(cases.take(case), points[:, starts.ravel()], coef)
        best.append(ends.reshape(_STARTS, size).min(axis=0))
    return np.array(best)


def _descend(cases: RandomCases, z: np.ndarray, coef: float) -> np.ndarray:
    """Levenberg-damped Newton steps on all cases at once. It returns the values reached."""
    value, damping, going = cases.objective(z, coef), np.ones(z.shape[1]), np.arange(z.shape[1])
    for _ in range(150):
        some = cases.take(going)
        gradient, hessian = _differences(lambda z, some=some: some.objective(z, coef), z[:, going])
        curvatures, axes = np.linalg.eigh(hessian)
        along = np.einsum("nij,ni->nj", axes, gradient) / (abs(curvatures) + damping[going, None])
        trial = z[:, going] - np.einsum("nij,nj->in", axes, along)
        gain = value[going] - some.objective(trial, coef)
        better = going[gain > 0]
        z[:, better], value[better] = trial[:, gain > 0], value[better] - gain[gain > 0]
        damping[going] *= np.where(gain > 0, 0.25, 8)
        if not len(going := going[abs(gain) > 1e-7]):
            break
    return cases.objective(z, coef)


def _differences(function: Callable, z: np.ndarray, h: float = 1e-4) -> tuple[np.ndarray, ...]:
    """The gradient [case, eta] and Hessian [case, eta, eta] by finite differences."""
    steps, here = h * np.eye(len(z))[:, :, None], function(z)
    up, down = (np.stack([function(z + sign * step) for step in steps], 1) for sign in (1, -1))
    hessian = (up + down - 2 * here[:, None])[:, None] * np.eye(len(z))
    for i, j in combinations(range(len(z)), 2):
        corner = function(z + steps[i] + steps[j])
        hessian[:, i, j] = hessian[:, j, i] = corner - up[:, i] - up[:, j] + here
    return (up - down) / (2 * h), hessian / h**2


def excesses(model: tdmjax.PopulationModel, size: int, seed: int) -> np.ndarray:
    """How far each fit ends above the search, [coefficient, case]; infinite if it failed."""
    cases = random_cases(model, size, seed)
    return np.nan_to_num(fitted_objectives(cases) - searched_objectives(cases), nan=np.inf)


def recovery_error(model: tdmjax.PopulationModel, size: int = 50) -> float:
    """The largest error in etas fitted with no prior to eight exact levels after one dose."""
    cases = random_cases(model, size, seed=0)
    since = cases.duration + np.array([[0], [0.5], [1], [2], [4], [10], [30], [100]])
    cases = replace(cases, doses=np.ones(size, int), since=since, drawn=since > 0)
    z = np.random.default_rng(0).uniform(-1.5, 1.5, (len(model.etas), size))
    cohort = event_table(replace(cases, observed=cases.predict(z))).query("OCC != 2")
    fits = tdmjax.fit(cohort, model, flat_coef=0, objective="least-squares").parameters
    eta = fits[[f"eta_{name}" for name in model.etas]].to_numpy().T
    return float(abs(eta - np.linalg.cholesky(model.omega) @ z).max())


def has_oracle(model: tdmjax.PopulationModel) -> bool:
    """Whether `RandomCases` has this model's levels and objective."""
    structure = model.structure
    formulas = structure.equations or structure.prediction or structure.variance
    further = structure.oral or structure.dose_parameters or model.occasion_omega.any()
    return not (formulas or further or model.record_items) and structure.compartments <= 2


def restart_excesses(model: tdmjax.PopulationModel, patients: int, seed: int) -> np.ndarray:
    """How far each fit of a simulated study ends above the best of ten random restarts.

    It is infinite if the fit failed, and negative if no restart did as well.
    """

    def excess(numeric: tdmjax.NumericModel, case: tdmjax.Case) -> jax.Array:
        def reached(start: jax.Array) -> jax.Array:
            fit = tdmjax.local_fit(numeric, case, start)
            return jnp.where(fit.status == tdmjax.Status.OK, fit.objective, jnp.inf)

        starts = np.random.default_rng(seed).normal(0, 1.5, (_STARTS, len(numeric.cholesky)))
        gap = tdmjax.fit_map(numeric, case).objective - jax.lax.map(reached, starts).min()
        return jnp.full(case.targets.time.shape, jnp.exp(gap))  # a forecast cannot be negative

    cohort = tdmjax.simulate(patients, seed=seed, model=model, drift="none")
    rows = tdmjax.study(cohort, model, methods=[excess], levels="all", bootstrap=0).forecasts
    gaps = rows.query("method == 'excess'").drop_duplicates(["id", "occasion"])["forecast"]
    with np.errstate(divide="ignore"):
        return np.nan_to_num(np.log(gaps.to_numpy()), nan=np.inf)


def _groups(names: list[str]) -> Iterator[tuple[str, list[tdmjax.PopulationModel]]]:
    for name in names or library_names():
        if has_oracle(model := tdmjax.load_model(name)):
            yield name, [model]
    forms = ["summed-variances"] * 6 + ["summed-sds", "log"] * 2
    for compartments in () if names else (1, 2):
        models = [random_model(seed, compartments, form) for seed, form in enumerate(forms)]
        yield f"random, {compartments} compartment", models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help="default: the library, and random models")
    parser.add_argument("--cases", type=int, default=1000, help="for each row")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Model | Fits | Misses | Failed | Largest excess | Below the search | Eta error |")
    print("|---" * 7 + "|")
    for name, models in _groups(options.models):
        size = options.cases // len(models)
        excess = np.hstack([excesses(m, size, options.seed + n) for n, m in enumerate(models)])
        counts = (excess.size, (excess > MARGIN).sum(), np.isinf(excess).sum())
        largest, below = excess[np.isfinite(excess)].max(), (excess < -MARGIN).sum()
        error = np.max([recovery_error(model) for model in models])
        print(
            f"| {name}", *counts, f"{largest:.2g}", below, f"{error:.0e} |", sep=" | ", flush=True
        )
    print("\n| Model | Fits | Misses | Failed | Largest excess |\n" + "|---" * 5 + "|")
    for name in options.models or library_names():
        if not has_oracle(model := tdmjax.load_model(name)):
            excess = restart_excesses(model, max(options.cases // 10, 1), options.seed)
            counts = (excess.size, (excess > MARGIN).sum(), np.isposinf(excess).sum())
            largest = excess[np.isfinite(excess)].max()
            print(f"| {name}", *counts, f"{largest:.2g} |", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
