"""Write data/example.csv: 30 simulated children, with the columns that a hospital would have."""

from pathlib import Path

from tdmjax.commands.simulate import simulate

EXAMPLE = Path(__file__).parents[1] / "data" / "example.csv"


def example_text() -> str:
    cohort = simulate(30, seed=1)
    recorded = cohort.loc[:, ~cohort.columns.str.startswith("TRUE_")]
    return recorded.to_csv(index=False, float_format="%g", lineterminator="\n")


if __name__ == "__main__":
    EXAMPLE.write_text(example_text(), encoding="utf-8", newline="\n")
