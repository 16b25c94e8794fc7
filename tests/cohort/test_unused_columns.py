"""A column that nothing reads is listed, and is never held."""

import numpy as np
import pandas as pd
import pytest

import tdmjax
from tdmjax.cohort import read
from tdmjax.errors import InputError
from tdmjax.runner.survey import load_models, survey
from tdmjax.settings.commands import FitSettings, StudySettings, SweepSettings

EXTRA = [f"{kind}{i}" for i in range(50) for kind in ("LAB", "NOTE")]
QUICK = {"model": "le2014", "methods": "population", "levels": "all"}


@pytest.fixture(scope="module")
def narrow(example):
    return pd.read_csv(example).filter(regex="^(?!TRUE_)")


@pytest.fixture(scope="module")
def wide(narrow):
    rows = np.arange(len(narrow))
    extra = {x: rows * 0.5 if "LAB" in x else [f"bed {i}" for i in rows] for x in EXTRA}
    return pd.concat([narrow, pd.DataFrame(extra)], axis="columns")


def stored(frame, form, folder):
    if form != "frame":
        getattr(frame, f"to_{form}")(folder / f"cohort.{form}", index=False)
    return frame if form == "frame" else folder / f"cohort.{form}"


@pytest.mark.parametrize("form", ["parquet", "csv", "frame"])
@pytest.mark.parametrize("kind", [StudySettings, SweepSettings, FitSettings])
def test_unused_columns_are_listed_and_reach_no_shard(
    narrow, wide, form, kind, tmp_path, monkeypatch
):
    def surveyed(frame):
        sizes = []

        def read_sheet(layout, table, account, original=read.read_sheet):
            sizes.append(table.shape)
            return original(layout, table, account)

        with monkeypatch.context() as patch:
            patch.setattr(read, "read_sheet", read_sheet)
            source, settings = stored(frame, form, tmp_path), kind.of(model="le2014")
            return survey(source, load_models(["le2014"]), settings, 500), sizes

    (plain, plain_sizes), (found, sizes) = surveyed(narrow), surveyed(wide)
    assert sizes == plain_sizes
    assert [name.split(": ")[1] for name in found.account.columns_not_used] == EXTRA
    assert found.n_shards > 1
    for one, other in zip(plain.shards(), found.shards(), strict=True):
        pd.testing.assert_frame_equal(one.events, other.events)
        pd.testing.assert_frame_equal(one.covariates, other.covariates)


def test_check_keeps_every_column(wide):
    assert set(EXTRA) <= set(tdmjax.check(wide, "le2014").cohort.covariates)


def test_a_column_that_an_option_names_is_read_and_the_others_are_offered(wide):
    result = tdmjax.study(wide, by="LAB3", include="LAB4>=0", report=False, **QUICK)
    assert set(result.strata["by"]) == {"LAB3"}
    assert len(result.manifest["cohort"]["columns_not_used"]) == len(EXTRA) - 2
    for option in ({"by": "LAB"}, {"include": "LAB>0"}):
        with pytest.raises(InputError, match="LAB0, NOTE0"):
            tdmjax.study(wide, **option, **QUICK)


def test_a_report_still_describes_a_column_of_zeros_and_ones(wide):
    late = np.where(np.arange(len(wide)) < len(wide) - 1, 0, 2)
    result = tdmjax.study(wide.assign(ICU=wide["ID"] % 2, LATE=late), **QUICK)
    described = result.characteristics.set_index("characteristic")
    assert described.loc["ICU", "count"] == (result.forecasts["id"].unique().astype(int) % 2).sum()
    assert "LATE" not in described.index


def test_an_open_quotation_in_an_unused_column_is_refused(tmp_path):
    rows = ["ID,TIME,AMT,DV,NOTE", '1,0,500,,"open', "1,2,,9,", '1,30,,4,closed"', "1,50,,3,"]
    (tmp_path / "cohort.csv").write_text("\n".join(rows))
    with pytest.raises(InputError, match="line 2: a quotation mark opens a cell"):
        tdmjax.study(tmp_path / "cohort.csv", **QUICK)


def test_an_unused_column_still_refuses_a_withheld_dose(narrow):
    with pytest.raises(InputError, match="the dose is marked"):
        tdmjax.study(narrow.assign(MAR_ACTION="held"), **QUICK)
