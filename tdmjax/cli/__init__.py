"""The command line: arguments and summaries, nothing else."""

from tdmjax.cli.process import tune_process


def main() -> None:
    tune_process()
    from tdmjax.cli import app  # loads NumPy, which reads the environment at once

    app.main()
