"""Write data/hospital: a small simulated extract, as a hospital would export it.

The children are invented. Their vancomycin levels follow a one-compartment model, and the dates
cross the night of 2024-11-03, when New York's clocks went back.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

PATIENTS = 12
ZONE = "America/New_York"
LLOQ = 4
MAPPING = f"""\
# Only what the defaults cannot know. docs/cohorts.md lists every key.
time_zone = "{ZONE}"
date_order = "mdy"

[routes]
PO = "skip"  # oral vancomycin is not absorbed

[doses.columns]
DUR = "infused over"

[covariates.values]
test = {{ "Creatinine, serum" = "SCR" }}
"""

Tables = dict[str, list[dict]]


def stamp(start: pd.Timestamp, hours: float) -> str:
    """The time on the ward's clock, `hours` after `start`."""
    return (start + pd.Timedelta(hours=hours)).tz_convert(ZONE).strftime("%m/%d/%Y %H:%M")


def concentration(hours: float, given: np.ndarray, dose: float, cl: float, volume: float) -> float:
    """mg/L after one-hour infusions of `dose` mg that start at the times `given`."""
    since, k = np.clip(hours - given, 0, None), cl / volume
    infused = np.minimum(since, 1)
    return float(np.sum(dose / cl * -np.expm1(-k * infused) * np.exp(-k * (since - infused))))


def add_course(
    tables: Tables, mrn: str, age: float, start: pd.Timestamp, rng: np.random.Generator
) -> None:
    """Three days of dosing every 6 hours, with a peak and a trough, then two more troughs."""
    weight, creatinine = round(9 + 2.8 * age, 1), rng.lognormal(np.log(0.25 + 0.025 * age), 0.2)
    cl = 0.26 * weight**0.75 * (0.4 / creatinine) ** 0.43 * rng.lognormal(0, 0.35)
    volume, dose = 0.64 * weight * rng.lognormal(0, 0.12), 5 * round(3 * weight)
    planned = 6.0 * np.arange(12)
    held = (planned == 36) & (rng.random() < 0.4)
    for hours, is_held in zip(planned, held, strict=True):
        action = "Held" if is_held else "Given"
        row = {"mrn": mrn, "taken": stamp(start, hours), "action": action, "dose": dose}
        tables["doses"].append(row | {"unit": "mg", "route": "IV", "infused over (min)": 60})
    for hours in (20.25, 23.5, 41.5, 65.75):
        level = concentration(hours, planned[~held], dose, cl, volume) * rng.lognormal(0, 0.12)
        result = f"<{LLOQ}" if level < LLOQ else f"{level:.1f}"
        row = {"mrn": mrn, "drawn": stamp(start, hours), "result": result, "unit": "ug/mL"}
        tables["levels"].append(row)
    measured = [(-3, "Weight", weight, "kg"), (-3, "Height", round(76 + 6 * age), "cm")]
    for hours in (-2, 21, 45):
        micromolar = round(88.4 * creatinine * rng.lognormal(0, 0.06))
        measured.append((hours, "Creatinine, serum", micromolar, "umol/L"))
    for hours, test, value, unit in measured:
        row = {"mrn": mrn, "drawn": stamp(start, hours), "test": test}
        tables["covariates"].append(row | {"result": str(value), "unit": unit})


def simulate() -> Tables:
    """The first child comes back six weeks later; the second has an oral dose and a lost sample."""
    rng = np.random.default_rng(0)
    tables: Tables = {"doses": [], "levels": [], "covariates": [], "patients": []}
    for number in range(PATIENTS):
        mrn, age = f"{71 + 13 * number:05}", rng.uniform(1, 16)
        start = pd.Timestamp("2024-10-26 15:00", tz="UTC") + pd.Timedelta(days=number)
        birth = (start - pd.Timedelta(days=365.25 * age)).strftime("%m/%d/%Y")
        tables["patients"].append({"mrn": mrn, "dob": birth, "sex": rng.choice(["F", "M"])})
        add_course(tables, mrn, age, start, rng)
        if number == 0:
            add_course(tables, mrn, age, start + pd.Timedelta(weeks=6), rng)
        if number == 1:
            oral = {"taken": stamp(start, 70), "dose": 125, "route": "PO", "infused over (min)": ""}
            tables["doses"].append(tables["doses"][-1] | oral)
            lost = {"drawn": stamp(start, 71.5), "result": "cancelled", "unit": ""}
            tables["levels"].append(tables["levels"][-1] | lost)
    return tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "data" / "hospital")
    folder = parser.parse_args().out
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in simulate().items():
        pd.DataFrame(rows).to_csv(folder / f"{name}.csv", index=False, lineterminator="\n")
    (folder / "mapping.toml").write_text(MAPPING)


if __name__ == "__main__":
    main()
