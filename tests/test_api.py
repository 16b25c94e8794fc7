"""What a user of the Python API can discover, and the annotations behind it."""

import inspect
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

import tdmjax
from scripts import make_keywords
from tdmjax import progress
from tdmjax.cli import summaries
from tdmjax.settings import commands
from tdmjax.wording import grouped_notices
from tests.oracles import dose, level, model_of, table

ROOT = Path(__file__).parents[1]
FUNCTIONS = {"plot_patient": "Plot", "regimens": "Regimen"} | {
    name: name.title()
    for name in ("check", "fit", "train", "study", "sweep", "score", "demo", "simulate")
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_option_is_in_the_signature_and_the_help(name):
    function = getattr(tdmjax, name)
    options = getattr(commands, f"{FUNCTIONS[name]}Settings").options()
    assert inspect.signature(function).parameters.keys() >= options.keys()
    for option, described in options.items():
        assert f"\n{option}\n    {described.field.description[:30]}" in function.__doc__


def test_the_typed_keywords_are_those_of_the_settings():
    def words(text):
        return "".join(text.split())

    written = make_keywords.PATH.read_text("utf-8")
    assert words(written) == words(make_keywords.source()), "run scripts/make_keywords.py"


def test_a_type_checker_knows_the_options(tmp_path):
    (script := tmp_path / "user.py").write_text(
        "import tdmjax\n"
        "tdmjax.study('a.csv', 'le2014', flat_coefs=[0.1], history='all').manifest['counts']\n"
        "tdmjax.study('a.csv', 'le2014', flat_coeffs=[0.1])\n"
        "tdmjax.fit('a.csv', 'le2014', censored='some')\n"
    )
    command = [sys.executable, "-m", "mypy", str(script)]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    assert [line.split(":")[1] for line in lines if ": error:" in line] == ["3", "4"]


def test_every_shape_annotation_that_is_reached_is_true():
    command = [sys.executable, "-m", "tests.shapes"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 200


def test_a_checked_cohort_gives_the_results_of_its_file(example):
    checked, settings = tdmjax.check(example), {"methods": "conventional", "report": False}
    first, second = (tdmjax.study(x, "le2014", **settings) for x in (checked.cohort, example))
    assert_frame_equal(first.forecasts, second.forecasts)
    assert "rrmse" in first._repr_html_()
    assert "passes" in checked._repr_html_()


def test_a_checked_cohort_keeps_its_units_for_a_later_model(tmp_path):
    cohort = table({"1": [dose(0), level(5), level(30)]}, **{"ALB [g/dL]": 4.0})
    text = model_of({"CL": "ALB / 8", "V": 50}).text + '\n[covariates]\nALB = { unit = "g/L" }\n'
    (model := tmp_path / "model.toml").write_text(text)
    result = tdmjax.study(tdmjax.check(cohort).cohort, model, methods="population", levels="all")
    assert result.forecasts["forecast"].item() == pytest.approx(20 * 2.718281828459045**-3)


def test_a_checked_cohort_is_not_mapped_twice_and_says_whom_it_lacks():
    course, mapping = [dose(0), level(5, 12_000), level(30, 1000)], {"units": {"DV": "ug/L"}}
    cohort = tdmjax.check(table({"1": course, "2": [dose(0, -5), *course]}), mapping=mapping).cohort
    settings = {"model": model_of({"CL": 5, "V": 50}), "methods": "population", "levels": "all"}
    with pytest.raises(tdmjax.InputError, match="Leave it out"):
        tdmjax.study(cohort, mapping=mapping, **settings)
    result = tdmjax.study(cohort, **settings)
    assert result.forecasts["observed"].tolist() == [1]
    assert "`check` had already left out 1 patient." in result.manifest["cohort"]["notes"]


def test_check_prints_a_repeated_fault_a_few_times_whatever_its_cells(capsys):
    summaries.check(tdmjax.check(table({str(i): [dose(0, -i), level(5)] for i in range(1, 41)})))
    printed = capsys.readouterr().out
    assert printed.count("error:") == 3
    assert "and 37 more rows like these" in printed


def test_the_problems_that_check_does_not_print_are_in_its_result(capsys):
    checked = tdmjax.check(table({str(i): [dose(0, -1), level(5)] for i in range(150)}))
    summaries.check(checked)
    assert "problems` in Python lists them all" in capsys.readouterr().out
    assert checked.problems.query("severity == 'error'")["row"].nunique() == 150


def test_check_says_when_its_result_lists_only_the_first_problems(capsys):
    checked = tdmjax.check(table({str(i): [dose(0, -1), level(5)] for i in range(10_500)}))
    summaries.check(checked)
    printed = capsys.readouterr().out
    assert "and at least 9,997 more rows" in printed
    assert "lists the first 10,000 of each kind" in printed
    errors = checked.problems.query("severity == 'error'")
    assert errors["patient"].tolist() == [str(i) for i in range(10_000)]


def test_long_work_is_logged_where_there_is_no_terminal_and_short_work_is_not(monkeypatch, capsys):
    with progress.showing(None) as show:
        show("Reading", 0, None)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_LOG_SECONDS", (0.01, 0.01))
    with progress.showing(None) as show:
        show("Forecasting", 2, 5)
        while "Forecasting, 2 of 5 shards done" not in capsys.readouterr().err:
            time.sleep(0.01)


def test_notices_that_differ_only_in_the_model_are_given_once():
    notices = [
        "a: few.",
        "Regression for a: none.",
        "a2: few.",
        "Regression for a2: none.",
        "a cat.",
    ]
    assert grouped_notices(notices, ["a", "a2"]) == [
        "a and a2: few.",
        "Regression for a and a2: none.",
        "a cat.",
    ]


def test_a_label_names_only_settings_that_results_have():
    with pytest.raises(tdmjax.InputError, match="put the value in the method's name"):
        tdmjax.Label("mine", depth=2)
    assert tdmjax.Label("mine", flat_coef=2) != tdmjax.Label("mine", flat_coef=3)
    assert tdmjax.Label("mine-2").method == "mine-2"
