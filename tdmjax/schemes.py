"""Which levels a fit may use."""

from typing import Literal, get_args

Scheme = Literal["all", "peak", "mid", "trough"]
SCHEMES: tuple[Scheme, ...] = get_args(Scheme)
