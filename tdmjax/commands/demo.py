"""The `demo` command."""

import os
from typing import Any

from tdmjax.commands.running import no_progress
from tdmjax.commands.simulate import simulate
from tdmjax.commands.study import run_study
from tdmjax.studies.result import Result
from tdmjax.studies.settings import DemoSettings, settings_from
from tdmjax.studies.shards import Progress

_NOTICE = (
    "This cohort is simulated, and was calibrated to give conventional MAP about the bias and "
    "error that Pham et al. (2026) report. It shows how a study works, and is no clinical evidence."
)


def demo(
    out: str | os.PathLike[str] | None = None, *, progress: Progress = no_progress, **settings: Any
) -> Result:
    """Simulate a cohort like the paper's and run the whole study on it.

    The cohort is kept with the results, as the table `cohort`.
    """
    checked = settings_from(DemoSettings, {"out": out, **settings})
    progress("Simulating", 0, None)
    cohort = simulate(checked.patients, seed=checked.seed)
    given = checked.model_dump(exclude={"patients"}) | {"model": "le2014"}
    return run_study(cohort, given, progress, notices=[_NOTICE], tables={"cohort": cohort})
