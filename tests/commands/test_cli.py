"""The command line, as a process."""

import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tdmjax.cli import main

MODEL = """name = "own"
[parameters]
CL = "{}"
V = "0.6 * WT"
[variances]
CL = 0.1
[error]
proportional_sd = 0.2
"""


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """The exit status, and all that is printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tdmjax", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, "".join(capsys.readouterr())

    return run


def test_study_prints_its_settings_and_its_table(run, example):
    options = [
        "--methods",
        "population",
        "--levels",
        "all,trough",
        "--history",
        "ALL",
        "--no-report",
    ]
    status, printed = run("study", example, "--model", "le2014", "le2013", "--out", "out", *options)
    assert status == 0
    assert "history all" in printed
    metrics = pd.read_parquet("out/metrics.parquet")
    assert len(metrics) == 4
    for row in metrics.itertuples():
        assert f"{row.rrmse:.1f} ({row.rrmse_low:.1f}, {row.rrmse_high:.1f})" in printed


def test_the_best_fixed_coefficient_is_shown_beside_the_learned_weight(run):
    rows = pd.DataFrame({"id": range(30), "observed": 10.0})
    variants = [("weighted-flattened", None, 11), ("flattened", 0.2, 12), ("flattened", 0.6, 15)]
    table = pd.concat(rows.assign(method=m, flat_coef=c, forecast=f) for m, c, f in variants)
    table.to_csv("f.csv", index=False)
    printed = run("score", "f.csv", "--out", "out", "--no-report")[1]
    assert "flattened 0.2" in printed.partition("The best fixed setting")[2]


def test_the_summary_measures_each_method_against_its_own_map_and_pairs_the_schemes(run):
    rows = pd.DataFrame({"id": range(30), "observed": 10.0})
    variants = [
        ("conventional", "all", 2, 15),
        ("conventional", "trough", 1, 30),
        ("conventional-all", "all", 4, 12),
        ("kalman", "all", 4, 11),
    ]
    parts = (rows.assign(method=m, levels=s, n_levels=n, forecast=f) for m, s, n, f in variants)
    pd.concat(parts).to_csv("f.csv", index=False)
    printed = run("score", "f.csv", "--out", "out", "--no-report")[1]
    # Relative errors are 40, 100, 18.2 and 9.5.
    assert re.search(r"kalman \* .* -8\.7 \(", printed)
    assert "is 8.7 points (95% CI 8.7 to 8.7) under that of conventional-all" in printed
    assert re.search(r"trough +30 +\+60\.0 .* 30 +\+60\.0", printed)


def test_the_other_commands_run(run):
    quick = ["--model", "le2014", "--levels", "all", "--no-report"]
    assert run("simulate", "--patients", 30, "--seed", 4, "--out", "c.parquet")[0] == 0
    assert "30 ok" in run("fit", "c.parquet", "--model", "le2014", "--out", "fit")[1]
    assert run("sweep", "c.parquet", *quick, "--flat-coefs", "0.01:10:6", "--out", "sweep")[0] == 0
    coefs = pd.read_parquet("sweep/metrics.parquet").query("method == 'flattened'")["flat_coef"]
    assert list(coefs) == pytest.approx([0.01 * 1000 ** (i / 5) for i in range(6)])
    pd.DataFrame({"ID": [1, 2], "DV": [10, 10], "IPRED": [12, 12]}).to_csv("f.csv", index=False)
    assert "+18.2" in run("score", "f.csv", "--out", "score", "--no-report")[1]
    assert "goti2018" in run("models")[1]
    assert "0.258" in run("models", "le2014")[1]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda c: c.drop(columns="SCR"), [], "column SCR: absent, and the model le2014 needs it"),
        (lambda c: c.assign(AMT=-c["AMT"]), [], "AMT: -"),
        (lambda c: c.assign(CMT=2), [], "CMT: a dose into this compartment is not supported"),
        (lambda c: c.assign(SCR=c["SCR"] * 88.4), [], "umol/L"),
        (lambda c: c, ["--model", "negative.toml"], "formula for CL in the model own gives -"),
        (lambda c: c, ["--model", "le2041"], "le2014"),
        (lambda c: c, ["--methods", "map"], 'no method "map"'),
        (lambda c: c, ["--flat-coefs", "1:0.1:5"], "0 < LOW < HIGH"),
        (lambda c: c, ["--flat-coefs", "-1"], "flat_coefs"),
        (lambda c: c, ["--history", "some"], "'last' or 'all'"),
        (lambda c: c, ["--by", "SITE"], "SITE is not a column"),
        (lambda c: c, ["--out", "x" * 300], "x" * 300),
    ],
)
def test_bad_input_is_named_and_exits_with_2(run, example, tmp_path, change, options, message):
    change(pd.read_csv(example).head(200)).to_csv("cohort.csv", index=False)
    (tmp_path / "negative.toml").write_text(MODEL.format("WT - 1000"))
    status, printed = run("study", "cohort.csv", "--model", "le2014", "--out", "out", *options)
    assert status == 2
    assert message in printed
    assert not (tmp_path / "out" / "manifest.json").exists()


STUDY = "study cohort.csv --methods population --no-report"
PLOT = "plot cohort.csv --model le2014 --id 1 --methods population"


@pytest.mark.parametrize(
    ("refused", "words", "mended", "written"),
    [
        (
            f"{STUDY} --model le2014",
            "as in --out results",
            "--out results",
            "results/metrics.parquet",
        ),
        (f"{STUDY} le2014 --out a", "add --model", "--model le2013", "a/metrics.parquet"),
        (
            f"{STUDY} --model le2014 --out {'x' * 300}",
            "Check the path",
            "--out a",
            "a/metrics.parquet",
        ),
        (PLOT, "as in --out patient.svg", "--out patient.svg", "patient.svg"),
        (f"{PLOT} --out a.docx", "ends in .svg, .pdf or .png", "--out a.png", "a.png"),
        ("simulate --patients 2", "--out cohort.parquet", "--out cohort.parquet", "cohort.parquet"),
    ],
    ids=["out", "model", "path", "picture", "ending", "simulate"],
)
def test_a_refused_command_runs_with_the_option_advised(
    run, example, refused, words, mended, written
):
    pd.read_csv(example).query("ID <= 3").to_csv("cohort.csv", index=False)
    status, printed = run(*refused.split())
    assert status == 2 and words in printed
    assert run(*refused.split(), *mended.split())[0] == 0
    assert Path(written).stat().st_size


def test_the_demo_keeps_its_tables_once_it_is_given_a_folder(run):
    demo = ["demo", "--patients", 5, "--no-report"]
    assert "Add --out FOLDER" in run(*demo)[1]
    assert not list(Path().iterdir())
    assert "Add --out FOLDER" not in run(*demo, "--out", "demo")[1]
    assert pd.read_parquet("demo/metrics.parquet")["n"].any()


def test_check_lists_problems_of_the_data_and_of_a_model(run, example):
    cohort = pd.read_csv(example)
    cohort.loc[cohort.index[cohort["EVID"] == 1][0], "AMT"] = -5
    cohort.to_csv("cohort.csv", index=False)
    status, printed = run("check", "cohort.csv", "--model", "goti2018")
    assert status == 2
    assert "AMT: -5" in printed
    assert "column HD: absent" in printed


def python(script, **environment):
    inherited = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=inherited | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the cache's place is Linux's")
def test_help_models_and_check_need_no_jax_and_the_cache_is_private(example, tmp_path):
    script = f"""
import sys
from tdmjax.cli import main
check = ["check", {str(example)!r}, "--model", "le2014"]
for arguments in (["--help"], ["study", "--help"], ["models"], check):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as stopped:
        assert stopped.code == 0
assert "jax" not in sys.modules
"""
    python(script, XDG_CACHE_HOME=str(tmp_path))
    assert stat.S_IMODE((tmp_path / "tdmjax").stat().st_mode) == 0o700


def test_the_python_api_changes_no_global_setting_and_keeps_no_cache(example, tmp_path):
    script = f"""
import jax
before = dict(jax.config.values)
import tdmjax
result = tdmjax.study({str(example)!r}, "le2014", methods="population")
assert result.forecasts["forecast"].dtype == "float64"
assert {{name: jax.config.values[name] for name in before}} == before
"""
    python(script, XDG_CACHE_HOME=str(tmp_path))
    assert not list(tmp_path.iterdir())
