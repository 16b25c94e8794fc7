"""`regimens` where every candidate is simulated, against SciPy and against dose scaling."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import simpson

import tdmjax
from tdmjax.errors import InputError
from tdmjax.model.load import parse_model
from tests import ode_oracle
from tests.oracles import dose, level, table

QUANTITIES = ["peak", "trough", "auc24"]
SATURABLE = """name = "saturable"
units = { level = "ng/mL" }
monitoring = { trough = [10000, 20000] }
support = { probability = [1.0], VMAX = [20] }
parameters = { V = 45, ALAG1 = 0.5 }
error = { proportional_sd = 0.1 }
[equations]
depot = "-1.5 * depot"
central = "1.5 * depot - VMAX * concentration / (4000 + concentration)"
"""
COURSE = [dose(0, 300, ADDL=2, II=12), level(30, 11.0)]


def curve(records, times):
    def rates(_, y, __):
        return -1.5 * y[0], 1.5 * y[0] - 20 * y[1] / (4 * 45 + y[1])

    course = sorted([*map(level, times), *records], key=lambda record: record["TIME"])
    return ode_oracle.simulate(
        course, rates, lambda y, _: y[1] / 45, lambda _: (0, 1, 0.5, 0), lambda _: np.zeros(2)
    )


def test_each_dose_of_a_saturable_drug_has_its_own_exposure():
    result = tdmjax.regimens(
        table({"a": COURSE}), parse_model(SATURABLE), doses=[100, 150, 400], intervals=9, days=2
    )
    rows = result.regimens
    assert set(rows["status"]) == {"ok"}
    for row in rows.query("dose < 400 or not steady_state").itertuples():
        if row.steady_state:
            records, last, begin, end = [dose(-1e-9, row.dose, SS=1, II=9)], 0, 0, 9
        else:
            times = row.start + 9 * np.arange(np.ceil(24 * row.day / 9))
            records = [COURSE[0], *(dose(time, row.dose) for time in times)]
            last, begin, end = times[-1], row.start + 24 * (row.day - 1), row.start + 24 * row.day
        interval, day = np.linspace(last, last + 9, 181), np.linspace(begin, end, 145)
        levels = curve(records, interval)
        area = simpson(curve(records, day), x=day) * 24 / (end - begin)
        assert_allclose(
            [row.peak, row.trough, row.auc24], [levels.max(), levels[-1], area], rtol=1e-3
        )
    # 400 mg every 9 h is more than 20 mg/h can clear, and 150 has the model's usual trough.
    overdosed = rows.query("dose == 400 and steady_state")
    assert np.isinf(overdosed["trough"].item())
    assert overdosed["probability"].item() == 0
    assert result.best["dose"].item() == 150
    assert result.manifest["settings"]["target_trough"] == [10_000, 20_000]


@pytest.mark.parametrize("method", ["posterior", "kalman"])
def test_simulating_each_dose_of_a_linear_model_gives_what_scaling_gives(method):
    text = """name = "linear"
    parameters = { CL = 4, V = 30, Q = 5, V2 = 40, ALAG1 = 0.2 }
    variances = { CL = 0.09, V = 0.04 }
    error = { proportional_sd = 0.15 }
    """
    settings = {"doses": [500, 900], "intervals": "12,2d", "infusion_hours": [0, 2], "days": 2}
    cohort = table({"a": [dose(0, 800, DUR=1, ADDL=2, II=12), level(14, 25), level(35, 9)]})
    scaled, stepped = (
        tdmjax.regimens(cohort, parse_model(text + more), method=method, **settings).regimens
        for more in ("", 'outputs = { level = "2 * concentration / 2" }')
    )
    for name in QUANTITIES:
        columns = [name, f"{name}_median", f"{name}_lower", f"{name}_upper"]
        assert_allclose(stepped[columns[0]], scaled[columns[0]], rtol=0.03)
        assert np.median(np.abs(stepped[columns] / scaled[columns] - 1)) < 0.01


def test_a_model_that_reads_the_dose_record_is_refused_by_name():
    text = SATURABLE.replace("ALAG1 = 0.5", 'F1 = "1 / (1 + AMT / 500)"')
    with pytest.raises(InputError, match="saturable reads AMT from a dose's record"):
        tdmjax.regimens(table({"a": COURSE}), parse_model(text), doses=100, intervals=12)
