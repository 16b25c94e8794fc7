import io

import pandas as pd
import pytest

import tdmjax
from benchmarks.measuring import read_cohort
from tdmjax.errors import InputError
from tdmjax.settings.groups import ReadOptions


@pytest.fixture
def read(tmp_path):
    """Read text, bytes or any source. Keywords are options or else keys of the mapping."""

    def read(source, **keys):
        if isinstance(source, str | bytes):
            (tmp_path / "cohort.csv").write_bytes(
                source.encode() if isinstance(source, str) else source
            )
            source = tmp_path / "cohort.csv"
        options = {key: keys.pop(key) for key in list(keys) if key in ReadOptions.model_fields}
        cohort, account = read_cohort(source, ReadOptions(**{"mapping": keys or None} | options))
        flow = account.flow().set_index("step")
        assert flow.iloc[1:].sum().tolist() == flow.loc["read"].tolist()
        return cohort, account

    return read


@pytest.fixture
def events(read):
    return lambda source, **keys: read(source, **keys)[0].events


@pytest.fixture
def refusal(read):
    """The message with which a source is refused."""

    def refusal(source, **keys):
        with pytest.raises(InputError) as error:
            read(source, **keys)
        return str(error.value)

    return refusal


@pytest.fixture(scope="session")
def assert_same():
    """Two cohorts must agree in all but their source rows and the order of their courses."""

    def flat(cohort):
        courses = cohort.courses.take(cohort.events["course"]).reset_index(drop=True)
        table = pd.concat([courses, cohort.events, cohort.covariates], axis="columns")
        table = table.drop(columns=["course", "row"]).sort_values("id", kind="stable")
        return table.reset_index(drop=True)

    def assert_same(cohort, expected):
        pd.testing.assert_frame_equal(flat(cohort), flat(expected), check_like=True, rtol=1e-12)

    return assert_same


@pytest.fixture
def predicted(tmp_path):
    """Population predictions for the text of an event table, or for hospital tables."""

    def predicted(source, parameters="", **keys):
        if isinstance(source, str):
            (tmp_path / "cohort.csv").write_text(source)
            source = tmp_path / "cohort.csv"
        (tmp_path / "model.toml").write_text(
            f'name = "m"\n[parameters]\nCL = 5\nV = 50\n{parameters}\n'
            "[variances]\nCL = 0.09\n[error]\nadditive_sd = 1\n"
        )
        result = tdmjax.fit(source, tmp_path / "model.toml", mapping=keys or None)
        return result.predictions["pred"].tolist()

    return predicted


@pytest.fixture
def check(tmp_path):
    """`tdmjax.check` of text or any source, under a model with these further lines."""

    def check(source, lines=None, **settings):
        if isinstance(source, str):
            (tmp_path / "cohort.csv").write_text(source)
            source = tmp_path / "cohort.csv"
        if lines is not None:
            settings["model"] = tmp_path / "model.toml"
            settings["model"].write_text(
                f'name = "m"\n[parameters]\nV = 50\n{lines}\n[variances]\n[error]\nlog_sd = 1\n'
            )
        return tdmjax.check(source, **settings)

    return check


@pytest.fixture(scope="session")
def tables():
    """Hospital tables from their text."""
    return lambda **texts: {x: pd.read_csv(io.StringIO(texts[x]), dtype=str) for x in texts}
