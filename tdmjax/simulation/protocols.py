"""How each age group is usually started on each drug, and what exposure is aimed at."""

from typing import NamedTuple

from tdmjax.model.population import PopulationModel


class Protocol(NamedTuple):
    """A ward's routine.

    Attributes
    ----------
    daily_dose : the starting dose, mg/kg/day.
    intervals : the share of patients on each dosing interval, in hours.
    target : the range of AUC24, mg h/L.
    half_life : hours; assumed until a patient's own levels give one.
    infusion : hours.
    """

    daily_dose: float
    intervals: dict[int, float]
    target: tuple[float, float]
    half_life: float
    infusion: float = 1.0


_VANCOMYCIN = {
    "neonates": Protocol(30, {8: 0.4, 12: 0.6}, (400, 600), 7),
    "children": Protocol(60, {6: 0.827, 8: 0.155, 12: 0.018}, (400, 600), 3),
    "adults": Protocol(28, {8: 0.15, 12: 0.75, 24: 0.1}, (400, 600), 9, infusion=2),
}
_GENTAMICIN = {
    "neonates": Protocol(4, {24: 1}, (70, 120), 8, infusion=0.5),
    "children": Protocol(7.5, {24: 1}, (70, 120), 2, infusion=0.5),
    "adults": Protocol(5, {24: 1}, (70, 120), 3, infusion=0.5),
}
_AMIKACIN = {
    group: protocol._replace(daily_dose=3 * protocol.daily_dose, target=(210, 360))
    for group, protocol in _GENTAMICIN.items()
}
_BY_DRUG = {"gentamicin": _GENTAMICIN, "tobramycin": _GENTAMICIN, "amikacin": _AMIKACIN}


def protocol_for(model: PopulationModel, population: str) -> Protocol:
    """Any drug but an aminoglycoside is dosed like vancomycin. An oral dose is given at once."""
    protocol = _BY_DRUG.get(model.drug.lower(), _VANCOMYCIN)[population]
    return protocol._replace(infusion=0) if model.structure.oral else protocol
