"""Simulated cohorts of other shapes than `tdmjax simulate` gives."""

import numpy as np
import pandas as pd

import tdmjax
from benchmarks import adult_baseline, baseline
from tdmjax.model.load import parse_model
from tdmjax.runs import spread

THREE_COMPARTMENTS = """
name = "fentanyl-like"
[parameters]
CL = "40 * (WT / 70)**0.75"
V = "13 * WT / 70"
Q = 280
V2 = 50
Q3 = 140
V3 = 290
[variances]
CL = 0.15
V = 0.1
V3 = 0.2
[error]
proportional_sd = 0.2
"""

MICHAELIS_MENTEN = """
name = "saturable"
[parameters]
KA = 1.2
CL = "13 * (WT / 70)**0.75"
V = "50 * WT / 70"
level = "central / V"
exchange = "6.5 * (level - tissue / 40)"
[equations]
depot = "-KA * depot"
central = "KA * depot - exchange - CL * level / (1 + level / 15)"
tissue = "exchange"
[variances]
CL = 0.09
V = 0.09
KA = 0.2
[error]
proportional_sd = 0.15
additive_sd = 1
"""
GOTI_STREAM = """$PROBLEM goti2018
$INPUT ID TIME AMT RATE DV AGE WT SCR FEMALE HD
$DATA adults.csv IGNORE=@
$SUBROUTINES ADVAN3 TRANS4
$PK
CREAT = SCR
IF (AGE.GT.65.AND.SCR.LT.1) CREAT = 1
CRCL = MIN((140 - AGE) * WT / (72 * CREAT) * 0.85**FEMALE, 150)
CL = THETA(1) * (CRCL / 120)**THETA(5) * THETA(6)**HD * EXP(ETA(1))
V1 = THETA(2) * WT / 70 * THETA(7)**HD * EXP(ETA(2))
Q = THETA(3)
V2 = THETA(4) * EXP(ETA(3))
S1 = V1
$ERROR
Y = F + F * EPS(1) + EPS(2)
$THETA 4.5 58.4 6.5 38.4 0.8 0.7 0.5
$OMEGA 0.1584 0.6659 0.326
$SIGMA 0.051529 11.56
$ESTIMATION METHOD=1 INTERACTION
"""


def adults(patients: int, seed: int, occasions: int | None = None, gap: int = 4) -> pd.DataFrame:
    """Goti 2018 patients dosed every 12 hours, with daily creatinine and mostly a trough alone.

    Levels are `gap` to `gap` + 2 doses apart, on two to five occasions or on as many as
    `occasions`. Clearance moves between them.
    """
    rng = np.random.default_rng(seed)
    count = np.full(patients, occasions) if occasions else rng.choice([2, 2, 3, 3, 4, 5], patients)
    owner, nth = spread(count)
    gaps = np.where(nth == 0, rng.integers(2, 5, len(nth)), gap + rng.integers(3, size=len(nth)))
    sampled = pd.Series(gaps).groupby(owner).cumsum().to_numpy()
    doses = sampled[np.cumsum(count) - 1] + 2
    dosed, number = spread(doses)
    hours = 12 * number + rng.normal(0, 0.3, len(number)).clip(-0.8, 0.8) * (number > 0)
    before = (np.cumsum(doses) - doses)[owner] + sampled
    peak = rng.random(len(owner)) < 0.2
    tested, day = spread(doses // 2)
    size = rng.choice([750.0, 1000, 1250, 1500], patients)[dosed]
    creatinine = rng.lognormal(0, 0.35, patients)[tested] * rng.lognormal(0, 0.08, len(day))
    parts = [
        {"ID": tested, "TIME": (24.0 * day - 5).clip(0), "EVID": 2, "SCR": creatinine.round(2)},
        {"ID": dosed, "TIME": hours, "EVID": 1, "AMT": size, "RATE": size / 1.5},
        {"ID": owner, "TIME": hours[before + 1] - rng.uniform(0.1, 0.9, len(owner)), "EVID": 0},
        {"ID": owner[peak], "TIME": hours[before[peak]] + 2.5, "EVID": 0},
    ]
    table = _in_order(parts).assign(SCR=lambda x: x["SCR"].ffill(), HD=0, DV=np.nan)
    person = table["ID"].to_numpy() - 1
    table["WT"] = rng.lognormal(4.35, 0.2, patients).round(1)[person]
    table["AGE"] = rng.integers(20, 90, patients)[person]
    table["SEX"] = pd.Categorical.from_codes(rng.integers(2, size=patients)[person], ["M", "F"])
    table.loc[table["EVID"] == 0, "DV"] = _goti_levels(rng, table, patients)
    return table


def one_course(patients: int, seed: int) -> pd.DataFrame:
    """About 5,000 doses and 500 occasions."""
    return adults(patients, seed, occasions=500, gap=9)


def with_unused_columns(patients: int, seed: int) -> pd.DataFrame:
    table, rng = adults(patients, seed), np.random.default_rng(seed)
    numbers = {f"LAB_{i}": rng.normal(size=len(table)).round(2) for i in range(80)}
    words = {f"NOTE_{i}": rng.choice(["ward", "theatre", "clinic"], len(table)) for i in range(20)}
    return pd.concat([table, pd.DataFrame(numbers | words)], axis="columns")


def _in_order(parts: list[dict]) -> pd.DataFrame:
    table = pd.concat(map(pd.DataFrame, parts)).round({"TIME": 2}).fillna({"AMT": 0, "RATE": 0})
    table = table.sort_values(["ID", "TIME"], kind="stable", ignore_index=True)
    return table.assign(ID=table["ID"] + 1)


def _goti_levels(rng: np.random.Generator, table: pd.DataFrame, patients: int) -> np.ndarray:
    cases = adult_baseline.prepare(table)
    row = cases.table["row"].to_numpy()
    eta = rng.normal(0, adult_baseline.VARIANCES**0.5, (patients, 3))[table["ID"][row] - 1]
    eta[:, 0] += rng.normal(0, 0.1, len(row))
    begin = cases.segment[baseline.course_start(cases.events)[row]]
    true = np.array(adult_baseline.concentrations(cases.segments, cases.levels, begin, eta))
    return (true + rng.normal(0, np.hypot(1.0, 0.15 * true))).round(1).clip(1)


def with_occasion_effects(name: str = "goti2018") -> str:
    """The text of a library model, with a between-occasion variance on clearance."""
    return f"{tdmjax.load_model(name).text}\n[occasion_variances]\nCL = 0.03\n"


def infusions(patients: int, seed: int, changes: int = 300) -> pd.DataFrame:
    """A rate that changes about hourly, and a level a day, for `THREE_COMPARTMENTS`."""
    rng = np.random.default_rng(seed)
    lengths = rng.uniform(0.25, 2, (patients, changes)).round(2)
    rates = rng.choice([0.025, 0.05, 0.1, 0.15, 0.2], lengths.shape)
    starts, (owner, day) = (
        lengths.cumsum(axis=1) - lengths,
        spread(lengths.sum(1).astype(int) // 24),
    )
    doses = {"TIME": starts.ravel(), "AMT": (rates * lengths).ravel(), "RATE": rates.ravel()}
    parts = [
        {"ID": np.arange(patients).repeat(changes), "EVID": 1} | doses,
        {"ID": owner, "TIME": 24 * day + rng.uniform(18, 24, len(day)), "EVID": 0, "DV": 1e-3},
    ]
    table = _in_order(parts)
    table["WT"] = rng.lognormal(4.3, 0.2, patients).round(1)[table["ID"] - 1]
    return _with_levels(rng, table, THREE_COMPARTMENTS)


def oral(patients: int, seed: int) -> pd.DataFrame:
    """`adults` who swallow their doses, for `MICHAELIS_MENTEN`."""
    table = adults(patients, seed).assign(RATE=0.0)
    return _with_levels(np.random.default_rng(seed), table, MICHAELIS_MENTEN)


def _with_levels(rng: np.random.Generator, table: pd.DataFrame, model: str) -> pd.DataFrame:
    """Each patient's levels lie around a multiple of the typical ones."""
    typical = tdmjax.fit(table, parse_model(model), progress=False).predictions["pred"]
    owner = table["ID"][table["EVID"] == 0].to_numpy() - 1
    error = rng.lognormal(0, 0.35, owner.max() + 1)[owner] * rng.lognormal(0, 0.2, len(owner))
    table.loc[table["EVID"] == 0, "DV"] = typical.to_numpy() * error
    return table
