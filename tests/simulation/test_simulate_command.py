import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from benchmarks.measuring import read_cohort
from scripts.make_example import EXAMPLE, example_text
from tdmjax.commands.simulate import simulate
from tdmjax.errors import InputError


def test_the_seed_decides_the_cohort():
    assert_frame_equal(simulate(5, seed=4), simulate(5, seed=4), check_exact=True)
    assert not simulate(5, seed=4).equals(simulate(5, seed=5))


@pytest.mark.parametrize("name", ["cohort.csv", "cohort.parquet"])
def test_a_file_in_chunks_holds_the_table_returned(tmp_path, monkeypatch, name):
    monkeypatch.setattr("tdmjax.simulation.table.CHUNK", 4)
    out = tmp_path / "new" / name
    cohort = simulate(10, out=out)
    written = pd.read_csv(out) if name.endswith("csv") else pd.read_parquet(out)
    assert_frame_equal(written.astype(cohort.dtypes), cohort)
    assert cohort.groupby("ID").TRUE_ETA_CL.first().nunique() == 10
    assert len(read_cohort(out)[0].courses) == 10
    assert list(out.parent.iterdir()) == [out]


def test_a_large_cohort_goes_to_its_file_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("tdmjax.commands.simulate.MOST_RETURNED", 5)
    returned = simulate(6, out=tmp_path / "cohort.parquet")
    written = pd.read_parquet(tmp_path / "cohort.parquet")
    assert returned.empty and list(returned) == list(written)
    assert written.ID.nunique() == 6


def test_a_file_is_replaced_only_when_asked_and_only_by_a_whole_cohort(tmp_path):
    out = tmp_path / "cohort.csv"
    out.write_text("precious")
    with pytest.raises(InputError, match="--overwrite"):
        simulate(2, out=out)
    with pytest.raises(InputError, match="le2014"):
        simulate(2, out=out, model="le2041", overwrite=True)
    assert out.read_text() == "precious"
    simulate(2, out=out, overwrite=True)
    assert out.read_text().startswith("ID,TIME,EVID,AMT,RATE,DV,")


@pytest.mark.parametrize(
    ("name", "message"), [("cohort.xlsx", ".parquet or .csv"), ("file/a.csv", "cannot be written")]
)
def test_an_unusable_path_is_refused(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        simulate(2, out=tmp_path / name)


def test_every_bad_setting_is_listed():
    with pytest.raises(InputError, match=r"(?s)5 problems.*patients.*seed.*drift.*shift.*colour"):
        simulate(0, seed=-1, drift="fast", clearance_shift=float("nan"), colour="red")


def test_the_example_is_what_its_script_makes():
    assert EXAMPLE.read_text(encoding="utf-8") == example_text()
