"""What a model must be like for its patients to be simulated."""

from tdmjax.errors import InputError
from tdmjax.model.population import PopulationModel
from tdmjax.model.schema import read_tables
from tdmjax.settings.groups import SimulationOptions

# Doses are scaled to what is prescribed only as the simulation runs, long after these are read.
_SIZE_OF_A_DOSE = {"AMT", "RATE", "DUR"}


def refuse_unsuited(model: PopulationModel, options: SimulationOptions) -> None:
    """Raise InputError with every reason why this model cannot be simulated with these options."""
    structure, problems = model.structure, []
    if read := sorted(model.record_items & _SIZE_OF_A_DOSE):
        problems.append(
            f"its formulas read {' and '.join(read)}, and a simulated dose is not known until the "
            "levels before it are. Tell a dose's record by EVID, and put a number in place of its "
            "size."
        )
    if f"R{structure.dosed[0]}" in structure.dose_parameters and not model.follows_nonmem:
        problems.append(
            "[dosing] rate makes a dose's duration depend on its size, which is not known until "
            "the levels before it are. Give a duration in its place."
        )
    programs = filter(None, [structure.program, structure.constants])
    can_drift = any("CL" in program.inputs("factor") for program in programs)
    if not can_drift and (options.drift != "none" or options.clearance_shift != 1):
        problems.append(
            "it has no line CL, VMAX or VM for a change in clearance to act on. Give --drift none "
            "and no --clearance-shift, or write the elimination with such a line."
        )
    if problems:
        raise InputError.listing(f"model {model.name}", problems)


def physical_parameters(model: PopulationModel) -> set[str]:
    """Those of the structure's CL and V that are a clearance and a volume.

    Under equations CL may be a VMAX, and a closed form of rate constants alone has a V of 1.
    """
    roles = read_tables(model.text, model.name).roles
    found = {role for line, role in roles.items() if role == "V" or line.upper() == "CL"}
    if model.structure.equations is None:
        return {"CL", "V"} if "V" in found else set()
    return found & set(model.structure.names)
