"""The command line: arguments, progress and summaries, nothing else."""

from tdmjax.cli.app import main

__all__ = ["main"]
