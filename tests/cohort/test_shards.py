import numpy as np
import pandas as pd
import pytest

from benchmarks.measuring import read_cohort
from tdmjax.cohort.cohort import join_shards
from tdmjax.cohort.read import read_shards
from tdmjax.errors import InputError
from tdmjax.settings.groups import ReadOptions
from tdmjax.tables.account import Account


def simulated(courses=60):
    """Courses of unequal length; each patient has one early in the table and one late."""
    rng = np.random.default_rng(0)
    course = np.repeat(np.arange(courses), rng.integers(1, 15, courses))
    dose = rng.random(len(course)) < 0.6
    columns = {"ID": course, "PATIENT": course % (courses // 2), "TIME": np.arange(len(course))}
    columns |= {"AMT": dose * 100.0, "DV": np.where(dose, np.nan, 5.0)}
    return pd.DataFrame(columns | {"WARD": [f"ward {x // 20}" for x in course]})


def stored(table, folder, form):
    if form == "csv":
        lines = table.to_csv(index=False).splitlines()
        noted = (line + ("\n\n# note" if i % 7 == 1 else "") for i, line in enumerate(lines))
        (folder / "c.csv").write_text("\n".join(noted))
        return folder / "c.csv"
    for part, first in enumerate(range(0, len(table), 100)):
        table[first : first + 100].to_parquet(folder / f"{part}.parquet", row_group_size=30)
    return folder


@pytest.mark.parametrize("form", ["csv", "parquet"])
@pytest.mark.parametrize("order", ["blocks", "one straggler", "shuffled"])
def test_shards_hold_whole_courses_and_change_nothing(tmp_path, assert_same, form, order):
    table = simulated()
    table.loc[len(table) - 1, "AMT"] = -1
    if order != "blocks":
        table = (
            table.sample(frac=1, random_state=0)
            if order == "shuffled"
            else table.iloc[[*range(1, len(table)), 0]]
        )
    source, options, account = (
        stored(table, tmp_path, form),
        ReadOptions(skip_invalid=True),
        Account(),
    )
    shards = list(read_shards(source, options, account, rows_per_shard=50))
    whole, expected = read_cohort(source, options)
    assert len(shards) > 5
    assert sum(len(shard.courses) for shard in shards) == 58
    assert_same(join_shards(shards), whole)
    assert sum(shard.events.size for shard in shards) == whole.events.size
    assert account.summary() == expected.summary()
    assert account.set_aside == {"29"}


def test_a_table_in_blocks_is_read_as_it_is_needed(tmp_path):
    account = Account()
    next(
        read_shards(
            stored(simulated(), tmp_path, "parquet"), ReadOptions(), account, rows_per_shard=50
        )
    )
    assert account.rows_read < 70


def test_problems_of_all_shards_are_raised_together(tmp_path):
    table = simulated()
    table.loc[[110, 305], "AMT"] = -1
    with pytest.raises(InputError, match=r"(?s)2 problems.*1.parquet, row 11,.*3.parquet, row 6,"):
        list(
            read_shards(
                stored(table, tmp_path, "parquet"), ReadOptions(), Account(), rows_per_shard=50
            )
        )


def test_lines_keep_their_numbers_deep_in_a_large_file(refusal):
    rows = (f"{i // 50},{i % 50},100,,{'x' * 60}" + "\n#" * (i % 9000 == 0) for i in range(70_000))
    text = "\n".join(["ID,TIME,AMT,DV,NOTE", *rows, "last,0,-1,,x"])
    assert f"line {text.count(chr(10)) + 1}, ID last" in refusal(text)


def test_a_flood_of_errors_is_counted_but_not_all_listed(refusal):
    message = refusal(pd.DataFrame({"ID": range(5000), "TIME": 0, "AMT": -1, "DV": None}))
    assert "has 5,000 problems" in message
    assert "and 4,000 more" in message
