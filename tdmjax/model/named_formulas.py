"""Renal function and body size, each written once, in the formula language itself.

Arguments are named for the standard covariate whose default unit they take: AGE in years, WT in
kg, HT in cm, SCR in mg/dL, GA in weeks, and FEMALE as 0 or 1.
"""

from typing import NamedTuple


class NamedFormula(NamedTuple):
    """`measures` is the standard covariate whose unit the result has, if there is one."""

    arguments: tuple[str, ...]
    formula: str
    measures: str | None = None


_KAPPA = "(0.7 if FEMALE else 0.9)"

NAMED_FORMULAS = {
    # Creatinine clearance, mL/min (Cockcroft and Gault 1976).
    "cockcroft_gault": NamedFormula(
        ("AGE", "WT", "SCR", "FEMALE"), "(140 - AGE) * WT / (72 * SCR) * (0.85 if FEMALE else 1)"
    ),
    # Estimated glomerular filtration rate, mL/min/1.73 m2.
    "bedside_schwartz": NamedFormula(("HT", "SCR"), "0.413 * HT / SCR"),
    "schwartz_1976": NamedFormula(
        ("AGE", "HT", "SCR", "FEMALE", "GA"),
        """HT / SCR * ((0.33 if GA < 37 else 0.45) if AGE < 1
                       else 0.70 if AGE > 13 and not FEMALE else 0.55)""",
    ),
    "ckd_epi_2009": NamedFormula(
        ("AGE", "SCR", "FEMALE"),
        f"""141 * min(SCR / {_KAPPA}, 1)**(-0.329 if FEMALE else -0.411)
            * max(SCR / {_KAPPA}, 1)**-1.209 * 0.993**AGE * (1.018 if FEMALE else 1)""",
    ),
    "ckd_epi_2021": NamedFormula(
        ("AGE", "SCR", "FEMALE"),
        f"""142 * min(SCR / {_KAPPA}, 1)**(-0.241 if FEMALE else -0.302)
            * max(SCR / {_KAPPA}, 1)**-1.200 * 0.9938**AGE * (1.012 if FEMALE else 1)""",
    ),
    # Normal creatinine for age and sex, after Ceriotti 2008 up to 15 years; 88.4 makes it mg/dL.
    "normal_creatinine": NamedFormula(
        ("AGE", "FEMALE"),
        """(-2.37330 - 12.91367 * log(AGE) + 23.93581 * sqrt(AGE) if AGE <= 15
            else (4.7137 * AGE - 15.347 if FEMALE else 9.5471 * AGE - 87.847) if AGE <= 17
            else 69.5 if FEMALE else 84) / 88.4""",
        measures="SCR",
    ),
    # Body mass index, kg/m2.
    "bmi": NamedFormula(("WT", "HT"), "WT / (HT / 100)**2"),
    # Janmahasatian 2005.
    "fat_free_mass": NamedFormula(
        ("WT", "HT", "FEMALE"),
        "9270 * WT / (8780 + 244 * bmi(WT, HT) if FEMALE else 6680 + 216 * bmi(WT, HT))",
        measures="WT",
    ),
    # Al-Sallami 2015, which tends to the adult formula with age.
    "child_fat_free_mass": NamedFormula(
        ("AGE", "WT", "HT", "FEMALE"),
        """fat_free_mass(WT, HT, FEMALE) * (1.11 - 0.11 / (1 + (AGE / 7.1)**-1.1) if FEMALE
                                            else 0.88 + 0.12 / (1 + (AGE / 13.4)**-12.7))""",
        measures="WT",
    ),
    # Devine's, for adults.
    "ideal_weight": NamedFormula(
        ("HT", "FEMALE"), "(45.5 if FEMALE else 50) + 2.3 * (HT / 2.54 - 60)", measures="WT"
    ),
    "adjusted_weight": NamedFormula(
        ("WT", "HT", "FEMALE"), "0.6 * ideal_weight(HT, FEMALE) + 0.4 * WT", measures="WT"
    ),
    # Body surface area, m2.
    "bsa_du_bois": NamedFormula(("WT", "HT"), "0.007184 * WT**0.425 * HT**0.725"),
    "bsa_mosteller": NamedFormula(("WT", "HT"), "sqrt(HT * WT / 3600)"),
    "bsa_haycock": NamedFormula(("WT", "HT"), "0.024265 * WT**0.5378 * HT**0.3964"),
}
