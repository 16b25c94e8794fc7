"""The commands. Each hands its arguments to the Python function of the same name."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import tdmjax
from tdmjax.cli import summaries
from tdmjax.cli.options import with_options
from tdmjax.engine.cache import keep_compiled_programs
from tdmjax.errors import InputError
from tdmjax.settings import commands
from tdmjax.settings.base import read_study_file

app = typer.Typer(
    help="Forecasting studies for therapeutic drug monitoring. A research tool, not dosing advice.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

CohortPath = Annotated[
    Path,
    typer.Argument(
        help="An event table, a folder of hospital tables, a TOML study file, or a NONMEM "
        "control stream, which brings its own model and data."
    ),
]
# `--model a b c` leaves b and c as arguments.
MoreModels = Annotated[list[str] | None, typer.Argument(hidden=True, metavar=" ")]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a letter of the data
        sys.stdout.reconfigure(errors="backslashreplace")
    keep_compiled_programs()
    try:
        app()
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        if error.filename is None:
            raise
        print(f"{error.filename}: {error.strerror}. Check the path.", file=sys.stderr)
        sys.exit(2)


def _merged(settings: dict[str, Any], more_models: list[str] | None) -> dict[str, Any]:
    if more_models and not settings["model"]:
        raise InputError(f"{more_models[0]}: one cohort is enough. If it is a model, add --model.")
    given = settings | {"model": [*(settings["model"] or ()), *(more_models or ())]}
    return {name: value for name, value in given.items() if value not in (None, [])}


def _choose_platform(settings: dict[str, Any]) -> None:
    """JAX opens every device that it finds, unless it is told otherwise before it loads."""
    if str(settings.get("device", "")).lower() == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"


def _run(command: str, source: Path, settings: dict[str, Any]) -> Any:
    given = read_study_file(source)[1] | {k: x for k, x in settings.items() if x is not None}
    if not given.get("out"):
        raise InputError("out: required. Say where the result goes, as in --out results.")
    _choose_platform(given)
    return getattr(tdmjax, command)(source, **settings)


@app.command()
@with_options(commands.DemoSettings)
def demo(**settings: Any) -> None:
    """Simulate a cohort like the paper's, and run the whole study on it."""
    _choose_platform(settings)
    summaries.study(tdmjax.demo(**settings))


@app.command()
@with_options(commands.StudySettings)
def study(cohort: CohortPath, more: MoreModels = None, **settings: Any) -> None:
    """Forecast each next occasion by every method; score, compare and report."""
    summaries.study(_run("study", cohort, _merged(settings, more)))


@app.command()
@with_options(commands.SweepSettings)
def sweep(cohort: CohortPath, more: MoreModels = None, **settings: Any) -> None:
    """Metrics over many flattening coefficients, and the best of them."""
    summaries.sweep(_run("sweep", cohort, _merged(settings, more)))


@app.command()
@with_options(commands.FitSettings)
def fit(cohort: CohortPath, **settings: Any) -> None:
    """MAP estimates from all of each patient's levels."""
    summaries.fit(_run("fit", cohort, _merged(settings, None)))


@app.command()
@with_options(commands.RegimenSettings)
def regimens(cohort: CohortPath, **settings: Any) -> None:
    """Peak, trough and AUC24 under candidate regimens. A research tool, not dosing advice."""
    summaries.regimens(_run("regimens", cohort, _merged(settings, None)))


@app.command()
@with_options(commands.TrainSettings)
def train(cohort: CohortPath, more: MoreModels = None, **settings: Any) -> None:
    """Train the learned methods on one cohort, to apply them to another with --trained."""
    summaries.train(_run("train", cohort, _merged(settings, more)))


@app.command()
@with_options(commands.ScoreSettings)
def score(
    forecasts: Annotated[Path, typer.Argument(help="A forecast table, or a study's folder.")],
    **settings: Any,
) -> None:
    """Evaluate a forecast table, ours or another program's."""
    _choose_platform({"device": "cpu"})
    summaries.study(_run("score", forecasts, settings))


@app.command()
@with_options(commands.PlotSettings)
def plot(cohort: CohortPath, **settings: Any) -> None:
    """Draw one patient: doses, levels, each method's forecast, and clearance."""
    if not settings["out"]:
        raise InputError("out: required. Name the picture, as in --out patient.svg.")
    given = _merged(settings, None)
    _choose_platform(read_study_file(cohort)[1] | given)
    tdmjax.plot_patient(cohort, **given)
    print(f"Wrote {settings['out']}.")


@app.command()
@with_options(commands.CheckSettings)
def check(cohort: CohortPath, more: MoreModels = None, **settings: Any) -> None:
    """Every problem in the data, and what a study would use."""
    result = tdmjax.check(cohort, **_merged(settings, more))
    summaries.check(result)
    raise typer.Exit(0 if result.passed else 2)


@app.command()
@with_options(commands.SimulateSettings)
def simulate(**settings: Any) -> None:
    """Simulate a cohort, with its true values."""
    if not settings["out"]:
        raise InputError("out: required. Name the file, as in --out cohort.parquet.")
    checked = commands.SimulateSettings.of(**settings)
    _choose_platform({"device": "cpu"})
    tdmjax.simulate(**settings)
    print(f"Wrote {checked.patients:,} simulated patients to {checked.out}.")


@app.command()
def models(
    name: Annotated[
        str | None, typer.Argument(help="A library name, a model file or a control stream.")
    ] = None,
) -> None:
    """List the library, or print one model, or a control stream, as a model file."""
    if name is None:
        summaries.models(tdmjax.models())
    else:
        model = tdmjax.load_model(name)
        typer.echo(model.text.encode(), nl=False)  # a model file is UTF-8
        for notice in model.notices:
            typer.echo(f"{model.name}: {notice}", err=True)
