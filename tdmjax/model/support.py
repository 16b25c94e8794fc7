"""A discrete prior: a table of parameter values, with a probability for each point."""

from collections.abc import Iterator

import numpy as np

from tdmjax.model.population import Support
from tdmjax.model.schema import ModelFile

_PROBABILITY = "probability"


def support_problems(file: ModelFile) -> Iterator[str]:
    """Whatever keeps `[support]` from being the model's whole prior."""
    if file.support is None:
        return
    if file.variances or file.occasion_variances:
        yield "[support]: it takes the place of variances. Remove it, or the tables of variances."
    probabilities = file.support.get(_PROBABILITY)
    if probabilities is None or len(file.support) < 2:
        yield "[support]: give probability = [...], and a list of as many values for each name."
        return
    if abs(sum(probabilities) - 1) > 0.011:
        yield f"[support] probability: they sum to {sum(probabilities):g}. They must sum to 1."
    for name, values in file.support.items():
        if len(values) != len(probabilities):
            counts = f"{len(values)} values for {len(probabilities)} probabilities"
            yield f"[support] {name}: {counts}. Give one value for each point."
        if name in file.parameters:
            yield f"[support] {name}: it is also a line of [parameters]. Keep one."


def as_random_effects(file: ModelFile) -> tuple[ModelFile, Support | None]:
    """Each name of a sound `[support]` as a first line: its geometric mean, times exp(eta)."""
    if file.support is None:
        return file, None
    values = {name: column for name, column in file.support.items() if name != _PROBABILITY}
    probability = np.divide(file.support[_PROBABILITY], sum(file.support[_PROBABILITY]))
    logs = np.log(list(values.values()))
    centre = logs @ probability
    lines = dict(zip(values, np.exp(centre).tolist(), strict=True))
    tables = {"parameters": lines | file.parameters, "variances": dict.fromkeys(values, 0.0)}
    return file.model_copy(update=tables), Support(logs - centre[:, None], probability)
