"""Small control streams and data files for tests."""

from pathlib import Path

import numpy as np
from scipy.linalg import expm

import tdmjax

RECORDS = {
    "PROBLEM": "test",
    "INPUT": "ID TIME AMT DV",
    "DATA": "data.csv IGNORE=@",
    "SUBROUTINES": "ADVAN1 TRANS2",
    "MODEL": None,
    "ABBREVIATED": None,
    "PK": "CL = THETA(1) * EXP(ETA(1))\nV = THETA(2)\nS1 = V",
    "DES": None,
    "ERROR": "Y = F + F * EPS(1)",
    "THETA": "(0, 5) (0, 50)",
    "OMEGA": "0.09",
    "SIGMA": "0.04",
    "ESTIMATION": "METHOD=1 INTERACTION",
}
DATA = "ID,TIME,AMT,DV\n1,0,1000,.\n1,1,.,16\n1,5,.,11\n1,20,.,3\n"
TIMES, LEVELS = np.array([1, 5, 20]), np.array([16, 11, 3])
TYPICAL = 20 * np.exp(-0.1 * TIMES)


def text_of(**records):
    """The stream of `RECORDS`, with `records` in place of its own. None leaves one out."""
    given = {name: text for name, text in (RECORDS | records).items() if text is not None}
    return "".join(f"${name} {text}\n" for name, text in given.items())


def stream(data=DATA, units=None, **records):
    """run1.mod, its data and any units, written to the working folder."""
    Path("run1.mod").write_text(text_of(**records))
    Path("data.csv").write_text(data)
    Path("run1.units.toml").unlink(missing_ok=True)
    if units:
        Path("run1.units.toml").write_text(units)
    return "run1.mod"


def fitted(*arguments, **records):
    return tdmjax.fit(stream(*arguments, **records), progress=False)


def pred(*arguments, **records):
    return fitted(*arguments, **records).predictions["pred"].to_numpy()


def amounts(constants, size, times=TIMES):
    """[time, compartment] after 1000 into the first. Keys are (from, to), and 0 is outside."""
    matrix = np.zeros((size + 1, size + 1))
    for (source, destination), constant in constants.items():
        matrix[source, source] -= constant
        matrix[destination, source] += constant
    return np.array([1000 * expm(matrix * time)[:, 1] for time in times])
