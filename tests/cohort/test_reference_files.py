import pandas as pd
import pytest

from tdmjax.commands.check import check_cohort
from tdmjax.settings.groups import ReadOptions


@pytest.mark.parametrize(
    ("name", "courses", "levels"),
    [
        ("vanco_proseval/data.csv", 10, 50),
        ("vanco_mimic_demo/data.csv", 37, 116),
        ("pheno/data.csv", 59, 155),
        ("bauer_tutorial/run402_data.csv", 30, 360),
        ("bauer_tutorial/run504_data.csv", 60, 240),
    ],
)
def test_published_cohorts_have_their_published_counts(read, reference, name, courses, levels):
    cohort, _ = read(reference / name)
    assert (len(cohort.courses), cohort.events["dv"].count()) == (courses, levels)


@pytest.mark.parametrize(
    "name",
    [
        *[f"events/{x}.csv" for x in ("dosing", "ss_lag", "ss_lag_over_ii", "time_varying")],
        *[f"ferx_anchors/{x}.csv" for x in ("addl_ties", "evid2_covariate")],
    ],
)
def test_dosing_scenarios_are_kept_as_written(read, reference, name):
    table = pd.read_csv(reference / name)
    table["DV"] = 1.0 * (table["EVID"] == 0)
    cohort, _ = read(table)
    for column in {"TIME", "EVID", "AMT", "RATE", "SS", "II", "ADDL", "CMT"} & set(table):
        assert cohort.events[column.lower()].tolist() == table[column].tolist()


def test_quinidine_passes_check_through_a_mapping(reference, tmp_path):
    (tmp_path / "mapping.toml").write_text(
        'interval_means_steady_state = true\nunits = { HT = "in" }\n'
        '[columns]\nII = "interval"\nWT = "Weight"\nHT = "Height"\n'
    )
    options = ReadOptions(mapping=tmp_path / "mapping.toml")
    result = check_cohort(reference / "quinidine" / "data.csv", options)
    assert result.passed
    assert (result.usable["doses"], result.usable["levels"]) == (1028, 361)
    assert (len(result.cohort.courses), result.cohort.events["ss"].sum()) == (136, 249)
    assert result.cohort.covariates["HT"][0] == 69 * 2.54


def test_a_mapping_renames_a_column_and_joins_the_patients(read, reference):
    join = {"file": "admissions.csv", "columns": {"PATIENT": "subject_id"}}
    source = reference / "vanco_mimic_demo" / "data.csv"
    _, account = read(source, columns={"HD": "RRT"}, join=join, include=["HD==0"])
    assert account.summary()["read"] == {"rows": 726, "courses": 37, "patients": 27}
    assert account.summary()["left_out"]["fails HD==0"]["courses"] == 6
