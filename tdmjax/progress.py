"""Showing how far a command has come: in a terminal, a notebook or a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

Progress = Callable[[str, int, int | None], None]
"""Called with the name of a stage, the shards done in it, and how many there are if known."""

# Seconds before the first report and between later ones, so that short work prints nothing.
_NOTEBOOK_SECONDS, _LOG_SECONDS = (2.0, 1.0), (10.0, 20.0)


@contextmanager
def showing(progress: Progress | bool | None) -> Iterator[Progress]:
    """The user's own callback, none for False, or a display that suits where the output goes."""
    if progress is not None and progress is not True:
        yield progress if callable(progress) else lambda *_: None
        return
    console = Console(stderr=True)
    if console.is_jupyter:
        display = _in_notebook()
    elif console.is_terminal:
        display = _bar(console)
    else:
        display = _ticking(lambda line: print(line, file=sys.stderr, flush=True), *_LOG_SECONDS)
    with display as show:
        yield show


@contextmanager
def _bar(console: Console) -> Iterator[Progress]:
    from rich import progress as bars

    stage = bars.TextColumn("{task.description}", markup=False)
    columns = (stage, bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn())
    with bars.Progress(
        bars.SpinnerColumn(), *columns, console=console, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("Starting", total=None)

        def show(stage: str, done: int, total: int | None) -> None:
            bar.tasks[task].total = total
            bar.update(task, description=stage, completed=done)

        yield show


@contextmanager
def _in_notebook() -> Iterator[Progress]:
    """One line under the cell, which is replaced as the work goes on and emptied at its end."""
    from IPython.display import Pretty, display

    line = display(Pretty(""), display_id=True)
    try:
        with _ticking(lambda text: line.update(Pretty(text)), *_NOTEBOOK_SECONDS) as show:
            yield show
    finally:
        line.update(Pretty(""))


@contextmanager
def _ticking(write: Callable[[str], None], first: float, later: float) -> Iterator[Progress]:
    """Reports by the clock, from a thread, since one stage may compile for a minute."""
    began, ended, state = time.monotonic(), threading.Event(), "Starting"

    def note(stage: str, done: int, total: int | None) -> None:
        nonlocal state
        state = f"{stage}, {done:,} of {total:,} shards done" if (total or 0) > 1 else stage

    def report() -> None:
        wait = first
        while not ended.wait(wait):
            write(f"tdmjax, {time.monotonic() - began:.0f} s: {state}")
            wait = later

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield note
    finally:
        ended.set()
        thread.join()
