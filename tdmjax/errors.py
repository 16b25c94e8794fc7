"""The error that bad input raises."""

from collections.abc import Sequence


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the place and the remedy."""

    def __init__(self, message: str, problems: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.problems = list(problems) or [message]

    @classmethod
    def listing(cls, source: str, problems: Sequence[str]) -> "InputError":
        """One error that lists every problem found in `source`."""
        count = "1 problem" if len(problems) == 1 else f"{len(problems):,} problems"
        return cls("\n  ".join([f"{source} has {count}", *problems]), problems)
