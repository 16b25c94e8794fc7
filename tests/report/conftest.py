from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tdmjax

EXAMPLE = Path(__file__).parents[2] / "data" / "example.csv"


@pytest.fixture(scope="session")
def cohort():
    """The example, with identifiers and a record number that would be noticed anywhere."""
    table = pd.read_csv(EXAMPLE)
    return table.assign(ID="SECRET" + table["ID"].astype(str), MRN=987_654_000 + table["ID"])


@pytest.fixture(scope="session")
def studied(cohort, tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    methods = "population,first-order,conventional,flattened,weighted-flattened,kalman"
    return tdmjax.study(cohort, "le2014", methods=methods, by="AGE:2", bootstrap=200, out=out)


@pytest.fixture
def forecasts():
    """A forecast table of 60 patients, in which each method has the log-scale SD given."""

    def make(methods, **columns):
        rng = np.random.default_rng(0)
        levels = pd.DataFrame(
            {"id": np.repeat(np.arange(60), 3), "observed": rng.uniform(5, 30, 180)}
        )
        parts = [
            levels.assign(method=name, forecast=levels["observed"] * rng.lognormal(0, sd, 180))
            for name, sd in methods.items()
        ]
        return pd.concat(parts, ignore_index=True).assign(**columns)

    return make
