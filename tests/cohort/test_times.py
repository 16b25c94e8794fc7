import pandas as pd
import pytest


def table(header, dose, level):
    return f"ID,AMT,DV,{header}\n1,100,,{dose}\n1,,5,{level}\n"


@pytest.mark.parametrize(
    ("header", "dose", "level", "keys"),
    [
        ("TIME", "2024-02-28 20:00", "2024-03-01T08:30:00", {}),
        ("TIME", "28/02/2024 20:00", "1/3/2024 8:30", {}),
        ("TIME", "2/28/24 8:00 PM", "3/1/24 8:30 AM", {}),
        ("TIME", "28.02.24 20:00", "01.03.24 08:30", {}),
        ("TIME", "28FEB2024:20:00:00", "1-Mar-24 08:30", {}),
        ("TIME", "2024-02-28 20:00+01:00", "2024-03-01 07:30Z", {}),
        ("TIME", "2124-02-28 11:30", "2124-02-29 24:00", {}),
        ("TIME", "03/04/24 20:00", "05/04/24 08:30", {"date_order": "dmy"}),
        ("DATE,TIME", "2024-02-28,20:00", "2024-03-01,8:30", {}),
        ("DAT1,TIME", "03/04/24,20", "05/04/24,8.5", {}),
        ("DAT2,TIME", "24-03-04,20:00", "24-03-06,8:30", {}),
        ("DATE,TIME", "1,20:00", "3,8:30", {}),
        ("DATE,TIME", "2024-02-28,0", "2024-03-01,36.5", {}),
    ],
)
def test_dates_and_clock_times_give_elapsed_hours(events, header, dose, level, keys):
    assert events(table(header, dose, level), **keys)["time"].tolist() == [0, 36.5]


@pytest.mark.parametrize(
    ("header", "dose", "level", "words"),
    [
        ("TIME", "03/04/2024 20:00", "05/04/2024 08:30", 'date_order = "dmy" or "mdy"'),
        ("TIME", "13/04/2024 20:00", "04/14/2024 08:30", "do not all have the same order"),
        ("TIME", "2024-02-28 20:00", "2024-02-30 08:30", "is not a date"),
        ("TIME", "2024-02-28 20:00", "2024-02-29", "has no time of day"),
        ("TIME", "2024-02-28 20:00", "2024-02-29 25:00", "is not a time"),
        ("TIME", "2024-02-28 20:00Z", "2024-02-29 08:00", "has no time zone"),
        ("TIME", "20:00", "08:30", "there is no date"),
        ("TIME", "45350.83", "45352.35", "a spreadsheet's dates"),
        ("DATE,TIME", "2024-02-28,0", "2024-02-29,12", "could be elapsed hours"),
        ("DATE,TIME", "2024-02-28,2000", "2024-02-29,0830", "clock times with no colon"),
    ],
)
def test_a_doubtful_time_is_never_guessed(refusal, header, dose, level, words):
    assert words in refusal(table(header, dose, level))


@pytest.mark.parametrize(
    ("evening", "morning", "hours"), [("03-09", "03-10", 11), ("11-02", "11-03", 13)]
)
def test_a_night_when_the_clocks_change_has_its_true_length(events, evening, morning, hours):
    times = [f"2024-{evening} 20:00", f"2024-{morning} 08:00"]
    assert events(table("TIME", *times), time_zone="America/New_York")["time"][1] == hours
    assert events(table("TIME", *times))["time"][1] == 12
    zoned = pd.to_datetime(times).tz_localize("America/New_York").as_unit("ns")
    assert events(pd.DataFrame({"ID": 1, "TIME": zoned, "AMT": 1, "DV": None}))["time"][1] == hours


@pytest.mark.parametrize("time", ["2024-03-10 02:30", "2024-11-03 01:30"])
def test_a_skipped_or_repeated_time_is_reported(refusal, time):
    message = refusal(table("TIME", "2024-03-09 20:00", time), time_zone="America/New_York")
    assert "line 3, ID 1, TIME: that time is skipped or repeated" in message
