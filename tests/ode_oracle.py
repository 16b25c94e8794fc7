"""Any system of equations over any history, by SciPy and without the package.

A model is `rates(time, amounts, record)`. `dosing(record)` gives a dose's compartment, from 0, its
F, its lag, and the hours of any zero-order input.
"""

from itertools import pairwise

import numpy as np
from scipy.integrate import solve_ivp

from tests.oracles import listed


def _flow(rates, amounts, inputs, begin, end, switches, method="LSODA"):
    """The amounts at `end`, and the inputs that are left. A bolus due at `end` is given."""
    edges = {t for start, hours, *_ in inputs for t in (start, start + hours)} | set(switches)
    edges = [begin, *sorted(t for t in edges if begin + 1e-9 < t < end - 1e-9), end]
    for left, right in pairwise(edges):
        inflow = np.zeros(len(amounts))
        for start, hours, into, amount in inputs:
            inflow[into] += amount / hours if start < (left + right) / 2 < start + hours else 0

        def slope(t, y, inflow=inflow, left=left, right=right):
            return np.add(rates(np.clip(t, left + 1e-12, right - 1e-12), y), inflow)

        if right > left:
            amounts = solve_ivp(slope, (left, right), amounts, method, rtol=1e-10, atol=1e-11).y[
                :, -1
            ]
        amounts, inputs = _boluses(amounts, inputs, right)
    return amounts, [one for one in inputs if one[0] + one[1] > end - 1e-9]


def _boluses(amounts, inputs, now):
    amounts, left = np.array(amounts, float), []
    for one in inputs:
        if one[1] == 0 and one[0] <= now + 1e-9:
            amounts[one[2]] += one[3]
        else:
            left.append(one)
    return amounts, left


def _input(record, dosing):
    into, share, lag, hours = dosing(record)
    amount = record["AMT"] * share
    hours = amount / record["RATE"] if record["RATE"] > 0 else record["DUR"] or hours
    return record["TIME"] + lag, hours, into, amount


def _steady(rates, record, dosing, initial):
    """The interval before the record, again and again until nothing changes."""
    now, interval = record["TIME"], record["II"] or 24
    own = (
        _input(record, dosing)
        if record["II"]
        else (now, 24, dosing(record)[0], 24 * record["RATE"])
    )
    amounts, inputs = np.array(initial, float), []
    for _ in range(2000):
        begun = _boluses(amounts, [*inputs, own], now)
        new, inputs = _flow(rates, *begun, now, now + interval, ())
        inputs = [(start - interval, *rest) for start, *rest in inputs]
        if np.allclose(new, amounts, rtol=1e-9, atol=1e-12):
            return new, inputs if record["II"] else []
        amounts = new
    raise AssertionError("there is no steady state")


def simulate(
    course, rates, observe, dosing, initial, timing="previous", switches=(), method="LSODA"
):
    """`observe(amounts, record)` at each level. `initial(record)` gives the amounts at a reset."""
    course, levels = listed(course, timing), []
    amounts, inputs = initial(course[0]), []
    for before, record in zip([course[0], *course], course, strict=False):
        holding = record if timing == "next" else before
        if record["EVID"] >= 3 or record["SS"] == 1:
            amounts, inputs = initial(record), []
        else:
            own = lambda t, y, at=holding: rates(t, y, at)  # noqa: E731
            amounts, inputs = _flow(
                own, amounts, inputs, before["TIME"], record["TIME"], switches, method
            )
        if record["EVID"] == 0:
            levels.append(observe(amounts, record))
        elif record["EVID"] in (1, 4):
            if record["SS"]:
                own = lambda t, y, at=record: rates(t, y, at)  # noqa: E731
                steady, pending = _steady(own, record, dosing, initial(record))
                amounts, inputs = np.add(amounts, steady) - initial(record), inputs + pending
            inputs += [_input(record, dosing)] if record["AMT"] else []
            amounts, inputs = _boluses(amounts, inputs, record["TIME"])
    return np.array(levels)
