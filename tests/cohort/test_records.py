"""What NONMEM's, Monolix's and Pmetrics' columns mean, and what is refused."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tdmjax.cohort.occasions import course_counts, number_occasions


def table(header, *rows):
    return "\n".join([f"ID,TIME,AMT,DV,{header}".strip(","), *rows]) + "\n"


@pytest.mark.parametrize(
    ("header", "row", "words"),
    [
        ("", "1,0,-5,", "AMT: -5 is negative"),
        ("", "1,,5,", "TIME: it is empty"),
        ("", ",0,5,", "ID: it is empty"),
        ("", "1,0,2-1,", 'AMT: "2-1" is not a number'),
        ("", "1,0,inf,", "AMT: inf is too large"),
        ("", "1,0,,-99", "DV: -99 is negative"),
        ("", "1,0,,BLQ", "censored but has no limit"),
        ("EVID", "1,0,5,,10101", "EVID: 10101 is not supported"),
        ("EVID", "1,0,5,,0", "EVID: 0 does not go with an AMT"),
        ("EVID", "1,0,,,1", "AMT: the dose has no amount"),
        ("RATE", "1,0,,,50", "AMT: the dose has no amount"),
        ("MDV", "1,0,,,0", "DV: the level is empty"),
        ("RATE", "1,0,5,,-3", "RATE: -3 is negative"),
        ("RATE,DUR", "1,0,1000,,500,1", "DUR: 1 h is not AMT / RATE"),
        ("SS,II", "1,0,5,,4,12", "SS: 4 is not supported"),
        ("SS", "1,0,5,,1", "SS needs an interval"),
        ("EVID,SS,DUR", "1,0,0,,1,1,2", "AMT: the dose has no amount"),
        ("ADDL", "1,0,5,,2", "ADDL needs an interval"),
        ("ADDL,II", "1,0,5,,1e9,1", "at most 10,000"),
        ("ADDL,II", "1,0,5,,1.5,1", "ADDL: 1.5 is not supported"),
        ("CENS", "1,0,,5,2", "CENS: 2 is not supported"),
        ("CENS", "1,0,,<5,-1", "contradicts the sign"),
        ("CENS,LIMIT", "1,0,,5,1,2", "interval is not supported"),
        ("CMT", "1,0,5,,-2", "CMT: -2 is not supported"),
        ("ADM", "1,0,5,,2", 'route "2" has no compartment'),
        ("OCC", "1,0,,5,1.5", "OCC: 1.5 is not supported"),
    ],
)
def test_an_invalid_row_is_refused_by_name_and_line(refusal, header, row, words):
    message = refusal(table(header, row))
    assert words in message
    assert "line 2" in message


@pytest.mark.parametrize(
    ("header", "rows", "words"),
    [
        ("OCC", ["1,0,5,,", "1,1,,5,2", "1,2,,5,1"], "line 4, ID 1, OCC: 1 runs backward"),
        ("OCC", ["1,0,5,,", "1,1,,5,1", "1,2,,5,"], "line 4, ID 1, OCC: the level has no occasion"),
        ("PATIENT", ["1,0,5,,a", "1,1,,5,b"], 'line 3, ID 1, PATIENT: "b" differs'),
        ("EVID", ["1,9,5,,1", "1,2,,5,0", "1,0,5,,4"], "line 3, ID 1, TIME: 2 runs backward"),
        ("DVID", ["1,0,5,,", "1,1,,5,1", "1,2,,5,1", "1,2,,5,2"], 'line 5, ID 1, DVID: "2"'),
        ("ADDL,II", ["1,0,5,,10000,1"] * 10, "more than 100,000 records"),
        ("", ["1,0,5,", "1,2e6,,5"], "more than 1,000,000 hours"),
    ],
)
def test_an_invalid_course_is_refused(refusal, header, rows, words):
    assert words in refusal(table(header, *rows))


def test_all_problems_come_in_one_pass_and_each_once(refusal):
    message = refusal(table("WT", "1,x,5,,70", "2,0,-1,,70", "3,0,5,,7O", "4,0,5,,900"))
    assert message.startswith("cohort.csv has 4 problems")


def test_evid_is_inferred(events):
    found = events(table("MDV", "1,0,100,0,1", "1,1,0,5,0", "1,2,0,999,1", "1,3,.,.,."))
    assert found["evid"].tolist() == [1, 0, 2, 2]
    assert_allclose(found["dv"], [np.nan, 5, np.nan, np.nan])


def test_an_ignored_level_is_counted_and_keeps_its_covariates(read):
    cohort, account = read(table("EVID,MDV,SCR", "1,0,100,.,1,1,1", "1,5,0,999,0,1,2"))
    assert cohort.covariates["SCR"].tolist() == [1, 2]
    assert list(account.summary()["flags"].values()) == [1]


def test_steady_state_and_intervals_are_kept_on_doses_alone(events):
    rows = ["1,0,0,,1,1,0,50,1", "1,5,,3,0,0,12,50,2", "1,9,80,,4,1,12,0,1", "1,21,80,,1,0,12,0,1"]
    found = events(table("EVID,SS,II,RATE,CMT", *rows))
    assert found[["evid", "ss", "ii", "rate", "cmt"]].to_numpy().T.tolist() == [
        [1, 0, 4, 1],
        [1, 0, 1, 0],
        [0, 0, 12, 12],
        [50, 0, 0, 0],
        [1, 2, 1, 1],
    ]


def test_a_rate_and_a_duration_stay_apart(events):
    found = events(table("RATE,DUR", "1,0,1000,,667,1.5", "1,9,1000,,,2", "1,20,1000,,-2,2"))
    assert found["rate"].tolist() == [667, 0, 0]
    assert found["dur"].tolist() == [0, 2, 2]


def test_ties_keep_the_order_of_the_file(events):
    found = events(table("", "1,12,,6", "1,12,100,", "1,12,,26", "1,0,100,"))
    assert found["row"].tolist() == [5, 2, 3, 4]


def test_the_clock_runs_on_where_time_restarts(read):
    rows = ["1,100,5,,1", "1,110,,2,0", "1,0,5,,4", "1,3,,2,0", "1,1,,,3", "1,2,,1,0", "2,7,5,,1"]
    cohort, _ = read(table("EVID", *rows))
    assert cohort.events["time"].tolist() == [100, 110, 0, 3, 1, 2, 7]
    assert cohort.events["clock"].tolist() == [0, 10, 10, 13, 13, 14, 0]
    assert number_occasions(cohort, 12).tolist() == [1, 2, -1]


def test_a_monolix_row_with_both_is_a_level_and_then_a_dose(events):
    found = events("ID,TIME,AMT,TINF,Y,ADM\n1,0,100,1,.,1\n1,12,100,2,6.5,1\n")
    assert found[["evid", "amt", "dur", "row"]].to_numpy().tolist() == [
        [1, 100, 1, 2],
        [0, 0, 0, 3],
        [1, 100, 2, 3],
    ]


def test_a_pmetrics_file_keeps_its_codes(read):
    cohort, _ = read(
        "POPDATA DEC_11\n#ID,EVID,TIME,DUR,DOSE,ADDL,II,INPUT,OUT,OUTEQ,CENS,C0,C1,C2,C3,WT\n"
        "GH,1,0,1,400,-1,12,1,.,.,.,.,.,.,.,70\nGH,0,2,.,.,.,.,.,-99,1,none,.,.,.,.,.\n"
        "GH,0,9,.,.,.,.,.,4,1,bloq,0.1,0.1,0,0,.\n"
    )
    found = cohort.events[["evid", "ss", "addl", "cens"]].to_numpy().tolist()
    assert found == [[1, 1, 0, 0], [2, 0, 0, 0], [0, 0, 0, 1]]
    assert list(cohort.covariates) == ["WT"]


@pytest.mark.parametrize(
    ("header", "row", "keys", "cens"),
    [
        ("", "1,9,,< 4.0", {}, 1),
        ("", "1,9,,>4", {}, -1),
        ("", "1,9,,BLQ", {"lloq": 4}, 1),
        ("CENS", "1,9,,4,1", {}, 1),
        ("BQL,LLOQ", "1,9,,2,1,4", {}, 1),
        ("EVID,MDV,BLQ,LLOQ", "1,9,,.,0,1,1,4", {}, 1),
    ],
)
def test_a_censored_level_holds_its_limit(events, header, row, keys, cens):
    assert events(table(header, row), **keys)[["evid", "dv", "cens"]].to_numpy().tolist() == [
        [0, 4, cens]
    ]


def test_units_in_headings_are_converted(events):
    found = events(
        "ID,TIME [min],AMT [g],RATE,II [day],SS,DV (ng/mL)\n1,0,1.5,0.025,1,1,\n1,90,,,,,9500\n"
    )
    assert_allclose(found[["time", "amt", "rate", "ii"]], [[0, 1500, 1500, 24], [1.5, 0, 0, 0]])
    assert found["dv"][1] == 9.5


def test_occasions_agree_with_a_plain_loop(read):
    rng = np.random.default_rng(0)
    time = rng.choice([0.1, 2.0, 4.0, 12.0, 30.0], 600).cumsum().round(1)
    dose = rng.random(600) < 0.3
    given = pd.DataFrame(
        {"ID": np.sort(rng.integers(40, size=600)), "TIME": time, "AMT": dose * 1.0}
    )
    cohort, _ = read(given.assign(DV=np.where(dose, np.nan, 5)))
    for hours in (0, 12):
        expected = []
        for _, course in given.groupby("ID"):
            occasion, opened, dosed = 0, -np.inf, False
            for row in course.itertuples():
                dosed |= row.AMT > 0
                if dosed and not row.AMT and round(row.TIME - opened, 6) > hours:
                    occasion, opened = occasion + 1, row.TIME
                expected += [] if row.AMT else [occasion if dosed else -1]
        assert number_occasions(cohort, hours).tolist() == expected


def test_given_occasions_are_kept_and_a_level_with_no_drug_has_none(read):
    rows = ["1,0,,1,,0", "1,1,90,,45,0", "1,1,,1,,0", "1,3,,9,,0", "1,4,,8,,7", "1,9,90,,45,7"]
    cohort, _ = read(table("RATE,OCC", *rows, "1,9,,3,,7"))
    assert number_occasions(cohort, 12).tolist() == [-1, -1, 0, 7, 7]
    assert course_counts(cohort, 12).to_numpy().tolist() == [[2, 3, 2, 1]]
