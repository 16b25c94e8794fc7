"""The command line on a console that lacks a letter, and with a damaged cache."""

import os
import subprocess
import sys

import pytest

import tdmjax

MODEL = """name = "Łódź"
[parameters]
CL = 5
V = 50
[variances]
CL = 0.1
[error]
proportional_sd = 0.2
"""


def run(*arguments, **environment):
    inherited = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-m", "tdmjax", *map(str, arguments)]
    return subprocess.run(command, env=inherited | environment, capture_output=True)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.toml").write_text(MODEL, "utf-8")
    return tmp_path / "model.toml"


def test_a_letter_that_the_console_lacks_is_escaped(tmp_path, model):
    (cohort := tmp_path / "in.csv").write_text("ID,TIME,AMT,DV\nŁ1,0,500,\nŁ1,2,,0\n", "utf-8")
    console = {"PYTHONIOENCODING": "cp1252", "XDG_CACHE_HOME": str(tmp_path)}
    done = run("check", cohort, **console)
    assert (done.returncode, done.stderr) == (0, b"")
    assert rb"\u01411" in done.stdout
    (tmp_path / "copy.toml").write_bytes(run("models", model, **console).stdout)
    assert tdmjax.load_model(tmp_path / "copy.toml").name == "Łódź"


@pytest.mark.skipif(sys.platform != "linux", reason="the cache's place is Linux's")
def test_a_compiled_program_that_was_cut_short_is_replaced(tmp_path):
    def entries_after_a_run():
        arguments = ("simulate", "--patients", 2, "--out", tmp_path / "out.csv", "--overwrite")
        done = run(*arguments, XDG_CACHE_HOME=str(tmp_path))
        assert (done.returncode, done.stderr) == (0, b"")
        return {path: path.stat().st_size for path in (tmp_path / "tdmjax").iterdir()}

    entries = entries_after_a_run()
    assert entries
    for path in entries:
        os.truncate(path, 1000)
    replaced = entries_after_a_run()
    assert replaced.keys() == entries.keys()
    assert min(replaced.values()) > 1000
    assert entries_after_a_run() == replaced


def test_device_cpu_opens_no_other_platform(example, tmp_path):
    arguments = ("fit", example, "--model", "le2014", "--device", "cpu", "--out", tmp_path / "out")
    # JAX stops if it is asked to open a platform that is not there.
    done = run(*arguments, JAX_PLATFORMS="cuda,cpu,absent", XDG_CACHE_HOME=str(tmp_path))
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_kept_program_that_calls_lapack_runs_again(example, tmp_path):
    regimen = ("--method", "kalman", "--days", 0, "--doses", 100, "--intervals", 8)
    for out in ("first", "second"):
        arguments = ("regimens", example, "--model", "le2014", *regimen, "--out", tmp_path / out)
        assert run(*arguments, XDG_CACHE_HOME=str(tmp_path)).returncode == 0
    first, second = (tdmjax.load_result(tmp_path / out).best for out in ("first", "second"))
    assert first.equals(second)
