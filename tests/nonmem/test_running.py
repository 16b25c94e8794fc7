"""A nonlinear stream gives one result however the work is laid out."""

import pickle
from dataclasses import replace

import numpy as np
from pandas.testing import assert_frame_equal

import tdmjax
from tdmjax.engine import backend
from tests.nonmem.streams import stream
from tests.nonmem.test_kinetics import METABOLITE


def data(patients):
    rng = np.random.default_rng(patients)
    return "".join(
        f"{id},{24 * day},{rng.integers(500, 1500)},.,1\n"
        f"{id},{24 * day + 6},.,{rng.uniform(8, 16):.1f},2\n"
        f"{id},{24 * day + 6},.,{rng.uniform(4, 9):.1f},3\n"
        for id in range(1, patients + 1)
        for day in range(2 + id % 3)
    )


def forecasts(path, *model, **settings):
    options = {"methods": "conventional", "levels": "all", "bootstrap": 0, "progress": False}
    return tdmjax.study(path, *model, **options, **settings).forecasts


def test_shards_a_pickled_model_and_the_gpus_form_change_nothing(monkeypatch):
    path = stream(data(12), **METABOLITE)
    whole = forecasts(path)
    assert set(whole["status"]) == {"ok"}
    sent = pickle.loads(pickle.dumps(tdmjax.load_model(path)))
    assert_frame_equal(forecasts("data.csv", sent, shard_rows=30), whole, rtol=1e-9)
    monkeypatch.setitem(backend.SIZINGS, "cpu", replace(backend.SIZINGS["gpu"], lanes=(64, 128)))
    assert_frame_equal(forecasts(path), whole, rtol=1e-6)
