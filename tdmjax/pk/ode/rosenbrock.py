"""One step of Rodas5P (Steinebach, BIT Numer Math 2023;63:27), a Rosenbrock method of order 5.

It is L-stable, so a fast absorption or equilibrium does not shorten its steps. That matters beyond
stiff models: a batch waits for its slowest case, and a search or a posterior tries extreme etas.

Each stage solves (I / (gamma h) - J) k_i = f(t + c_i h, y + sum_j a_ij k_j)
+ sum_j C_ij k_j / h + h d_i df/dt. The last stage is the estimate of the error.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxtyping import Array

from tdmjax.pk.small_algebra import fusion_barrier, reciprocal

Vector = Sequence[Any]
Sparse = Mapping[tuple[int, int], Any]
"""The entries of a matrix that are not always 0, by row and column."""

ORDER = 5
_GAMMA = 0.21193756319429014
_LAST = (
    -7.502846399306121,
    2.561846144803919,
    -11.627539656261098,
    -0.18268767659942256,
    0.030198172008377946,
)
_A = (
    (),
    (3.0,),
    (2.849394379747939, 0.45842242204463923),
    (-6.954028509809101, 2.489845061869568, -10.358996098473584),
    (2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641),
    _LAST,
)
_C = (
    (),
    (-14.155112264123755,),
    (-17.97296035885952, -2.859693295451294),
    (147.12150275711716, -1.41221402718213, 71.68940251302358),
    (165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306),
    (
        24.854864614690072,
        -3.0009227002832186,
        47.4931110020768,
        5.5814197821558125,
        -0.6610691825249471,
    ),
    (
        30.91273214028599,
        -3.1208243349937974,
        77.79954646070892,
        34.28646028294783,
        -19.097331116725623,
        -28.087943162872662,
    ),
    (
        37.80277123390563,
        -3.2571969029072276,
        112.26918849496327,
        66.9347231244047,
        -40.06618937091002,
        -54.66780262877968,
        -9.48861652309627,
    ),
)
_TIMES = (
    0,
    0.6358126895828704,
    0.4095798393397535,
    0.9769306725060716,
    0.4288403609558664,
    1,
    1,
    1,
)
_D = (
    _GAMMA,
    -0.42387512638858027,
    -0.3384627126235924,
    1.8046452872882734,
    2.325825639765069,
    0,
    0,
    0,
)


def attempt(
    rates: Callable[[Array, Vector], Vector], jacobian: Sparse, t: Array, y: Vector, h: Array
) -> tuple[Vector, Vector]:
    """The amounts after `h` hours, and their error. The last column of `jacobian` is df/dt."""
    size, per_hour = len(y), fusion_barrier(reciprocal(h))
    factors = fusion_barrier(factorized(jacobian, size, per_hour * (1 / _GAMMA)))
    stages: list[Vector] = []
    point = y
    for stage, (coupling, time, slope) in enumerate(zip(_C, _TIMES, _D, strict=True)):
        point = _plus(y, _A[stage], stages) if stage < len(_A) else _plus(point, (1,), stages[-1:])
        point = fusion_barrier(point)
        side = list(rates(t + time * h, point))
        for i in range(size):
            if stage:
                side[i] += per_hour * sum(c * k[i] for c, k in zip(coupling, stages, strict=True))
            if slope and (i, size) in jacobian:
                side[i] += slope * h * jacobian[i, size]
        stages.append(fusion_barrier(solved(factors, fusion_barrier(side))))
    return _plus(point, (1,), stages[-1:]), stages[-1]


def _plus(y: Vector, weights: Sequence[float], stages: Sequence[Vector]) -> Vector:
    pairs = list(zip(weights, stages, strict=True))
    return [sum((w * k[i] for w, k in pairs), y[i]) for i in range(len(y))]


def factorized(jacobian: Sparse, size: int, diagonal: Array) -> dict[tuple[int, int], Any]:
    """L and U of diagonal x I - J, with the reciprocals of the pivots on the diagonal.

    The central compartment is first and touches the most others, so it is eliminated last. A
    compartmental matrix needs no pivoting, and elsewhere a poor pivot shortens the step.
    """
    matrix = {(i, j): -value for (i, j), value in jacobian.items() if j < size}
    matrix |= {(i, i): diagonal + matrix.get((i, i), 0) for i in range(size)}
    for j in reversed(range(size)):
        matrix[j, j] = reciprocal(matrix[j, j])
        for i in [i for i in range(j) if (i, j) in matrix]:
            matrix[i, j] = matrix[i, j] * matrix[j, j]
            for k in [k for k in range(j) if (j, k) in matrix]:
                matrix[i, k] = matrix.get((i, k), 0) - matrix[i, j] * matrix[j, k]
    return matrix


def solved(factors: Sparse, side: Vector) -> Vector:
    x, size = list(side), len(side)
    for i in reversed(range(size)):
        x[i] -= sum(factors[i, j] * x[j] for j in range(i + 1, size) if (i, j) in factors)
    for i in range(size):
        x[i] -= sum(factors[i, j] * x[j] for j in range(i) if (i, j) in factors)
        x[i] *= factors[i, i]
    return x
