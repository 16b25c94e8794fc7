"""Which of a model's measured quantities a study forecasts. Every one of them is fitted."""

from collections.abc import Sequence

import numpy as np

from tdmjax.cohort.cohort import Cohort, output_values
from tdmjax.errors import InputError
from tdmjax.model.population import PopulationModel
from tdmjax.settings.groups import CaseOptions
from tdmjax.vocabulary import LEVEL


def is_chosen(cohort: Cohort, options: CaseOptions) -> np.ndarray:
    """Whether each record is of the output that `with_output` has chosen, if it has."""
    column, _, value = (options.output or "").partition("=")
    return (
        output_values(cohort, column) == float(value)
        if value
        else np.ones(len(cohort.events), bool)
    )


def with_output(
    options: CaseOptions, models: Sequence[PopulationModel], sample: Cohort
) -> CaseOptions:
    """With `output` as COLUMN=NUMBER. By default it is the lowest number that a level has."""
    model = next((model for model in models if model.output_column), None)
    if model is None or model.output_column is None:
        if options.output:
            raise InputError("output: no model has several outputs. Leave it out.")
        return options
    column, is_level = model.output_column, sample.events["evid"].to_numpy() == LEVEL
    present = [f"{value:g}" for value in np.unique(output_values(sample, column)[is_level])]
    named = {
        name.lower(): str(i) for i, name in enumerate(model.outputs, 1) if len(model.outputs) > 1
    }
    asked = (options.output or "").rpartition("=")[2].strip().lower()
    if asked and named.get(asked, asked) not in present:
        choices = [name for name, number in named.items() if number in present] or present
        raise InputError(
            f"output: no level has the {column} {asked}. Choose from {', '.join(choices)}."
        )
    chosen = named.get(asked, asked) or next(iter(present), "1")
    return options.model_copy(update={"output": f"{column}={chosen}"})
