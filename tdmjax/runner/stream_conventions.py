"""What a control stream needs where the cohort was not made for it.

Its author shaped the data to suit the code. Another cohort has no such RATE codes, extra records
or transformed levels, so NONMEM's rules would lose doses there, or compare unlike numbers.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tdmjax.cohort.stream_data import StreamData
from tdmjax.errors import InputError
from tdmjax.model.population import PopulationModel


def suited(
    models: Sequence[PopulationModel], source: Any, has_rate_codes: bool
) -> list[PopulationModel]:
    """`has_rate_codes` says whether any record of the cohort has a negative RATE."""
    adapt = _for_its_data if isinstance(source, StreamData) else _for_another_cohort
    return [adapt(model, has_rate_codes) if model.follows_nonmem else model for model in models]


def _for_its_data(model: PopulationModel, has_rate_codes: bool) -> PopulationModel:
    if _is_transformed(model):
        model = _noted(model, "levels and errors are on the transformed scale of its DV.")
    if _inputs(model) and not has_rate_codes:
        model = _noted(model, f"no dose has a negative RATE, so none uses {_inputs(model)}.")
    return model


def _for_another_cohort(model: PopulationModel, has_rate_codes: bool) -> PopulationModel:
    if _is_transformed(model):
        raise InputError(
            f"The model {model.name} predicts a level's root, or a logarithm that is not the "
            "natural one, and a cohort holds plain levels. Write Y with LOG(F) and rescale its "
            "error, or transform DV in a file that is laid out as $INPUT says."
        )
    if _inputs(model) and not has_rate_codes:
        text = f"the cohort has no negative RATE, so any dose with no rate takes {_inputs(model)}."
        model = _noted(replace(model, models_every_bolus=True), text)
    if model.doses_by_formula:
        text = "its code gives the doses, so each record holds until the next, implied doses too."
        model = _noted(replace(model, counts_implied_doses=True), text)
    return model


def _noted(model: PopulationModel, text: str) -> PopulationModel:
    return replace(model, notices=(*model.notices, text))


def _inputs(model: PopulationModel) -> str:
    return " or ".join(name for kind in "DR" for name in model.structure.of_doses(kind))


def _is_transformed(model: PopulationModel) -> bool:
    """Whether the last thing done to an amount, but for scaling it, is a root or a logarithm."""
    program = model.structure.prediction
    names = ("log", "log10", "sqrt", "exp", "power")
    taken = [x.operation for x in (program.steps if program else ()) if x.operation in names]
    return bool(taken) and taken[-1] in names[:3] and not model.output_column
