"""Array operations along the leading axes, in the forms that XLA compiles well for a CPU.

`jnp.dot` and `jnp.linalg` want the batch first, which leaves a CPU's vector units with rows of
two numbers. Written out like this, every operation runs along the trailing axis of cases.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, Num

Arrays = TypeVar("Arrays")
FEW_ETAS = 8
"""Up to this many, products over the etas are written out for XLA to fuse."""
MOST_ETAS = 24
"""Up to this many, sums and solves run along the axis of cases. Beyond it, libraries do better."""


def fusion_barrier(arrays: Arrays) -> Arrays:
    """The same values, computed once and kept.

    XLA would otherwise work them out afresh inside everything that uses them, in loops too
    tangled to vectorise.
    """
    return lax.optimization_barrier(arrays)


@jax.custom_jvp
def reciprocal(value: Array) -> Array:
    """1 / value, with a derivative that reuses the result where JAX's own would divide again."""
    return 1 / value


reciprocal.defjvps(lambda tangent, result, _: -tangent * result * result)


def total(values: Num[Array, "n ..."]) -> Num[Array, "..."]:
    """The sum over the leading axis. A short one is written out, so that XLA can fuse it."""
    if len(values) > MOST_ETAS:
        return values.sum(axis=0, dtype=values.dtype)
    return sum((values[i] for i in range(1, len(values))), values[0])


def dot(left: Float[Array, "n ..."], right: Float[Array, "n ..."]) -> Float[Array, "..."]:
    return total(left * right)


def matrix_product(
    left: Float[Array, "n k ..."], right: Float[Array, "k m ..."]
) -> Float[Array, "n m ..."]:
    if len(right) > MOST_ETAS:
        return jnp.einsum("ik...,kj...->ij...", left, right)
    return dot(left.swapaxes(0, 1)[:, :, None], right[:, None])


def identity(like: Float[Array, "n ..."]) -> Float[Array, "n n ..."]:
    """The identity matrix, shaped to broadcast against matrices over the vectors `like`."""
    return jnp.eye(len(like)).reshape((len(like),) * 2 + (1,) * (like.ndim - 1))


def _eliminate(matrix: Float[Array, "n m ..."]) -> tuple[Array, Array, Array]:
    """Gauss-Jordan elimination: the reduced matrix, and each pivot's row and value when it is used.

    A negative pivot is taken as positive, which turns a Newton step on a ridge downhill.
    """
    rows = jnp.arange(len(matrix)).reshape((-1,) + (1,) * (matrix.ndim - 1))

    def one_column(matrix: Array, j: Array) -> tuple[Array, Any]:
        row, column = (lax.dynamic_index_in_dim(matrix, j, axis) for axis in (0, 1))
        pivot = lax.dynamic_index_in_dim(row, j, 1)
        row, column = fusion_barrier((row * (1 / jnp.abs(pivot)), column))
        return jnp.where(rows == j, row, matrix - column * row), (row[0], pivot[0, 0])

    reduced, used = lax.scan(one_column, matrix, jnp.arange(len(matrix)))
    return reduced, used[0], used[1]


def factorize(
    matrix: Float[Array, "n n ..."],
) -> tuple[Float[Array, "n n ..."], Float[Array, "n ..."]]:
    """L and D of L D L', for a positive definite matrix."""
    _, rows, pivots = _eliminate(matrix)
    lower = jnp.tri(len(matrix)).reshape(identity(pivots).shape)
    return lower * rows.swapaxes(0, 1), jnp.abs(pivots)


def solve(
    matrix: Float[Array, "n n ..."], vector: Float[Array, "n ..."]
) -> tuple[Float[Array, "n ..."], Bool[Array, "..."]]:
    """inv(matrix) @ vector, and whether the symmetric matrix was positive definite.

    One of more than `MOST_ETAS` rows must be, and is left to LAPACK.
    """
    if len(matrix) > MOST_ETAS:
        root = lax.linalg.cholesky(jnp.moveaxis(matrix, (0, 1), (-2, -1)), symmetrize_input=False)
        solution = cho_solve((root, True), jnp.moveaxis(vector, 0, -1)[..., None])[..., 0]
        return jnp.moveaxis(solution, -1, 0), jnp.isfinite(solution[..., 0])
    reduced, _, pivots = _eliminate(jnp.concatenate([matrix, vector[:, None]], axis=1))
    return reduced[:, -1], total(jnp.where(pivots > 0, 0.0, 1.0)) == 0


def weighted_outer(
    weight: Float[Array, "item ..."], vectors: Float[Array, "item n ..."]
) -> Float[Array, "n n ..."]:
    """The sum of weight x v v'."""
    if vectors.shape[1] > FEW_ETAS:
        return jnp.einsum("ki...,kj...->ij...", weight[:, None] * vectors, vectors)
    return dot(weight[:, None, None], vectors[:, :, None] * vectors[:, None])


def preaccumulated(function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """A function of each case's own numbers, differentiated once for each of them that varies.

    Forward mode then costs little more for many directions than for a few.
    """

    def derivative(arguments: tuple, tangents: tuple) -> tuple[Arrays, Arrays]:
        (leaves, tree), changes = jax.tree.flatten(arguments), jax.tree.leaves(tangents)
        varying = [i for i, change in enumerate(changes) if not isinstance(change, SymbolicZero)]

        point = [leaves[i] for i in varying]

        def of_varying(*values: Array) -> Arrays:
            moved = dict(enumerate(leaves)) | dict(zip(varying, values, strict=True))
            return function(*jax.tree.unflatten(tree, moved.values()))

        def along(axis: Array) -> tuple[Arrays, Arrays]:
            direction = [jnp.full_like(value, axis[i]) for i, value in enumerate(point)]
            return jax.jvp(of_varying, point, direction)

        value, partials = jax.vmap(along, out_axes=(None, 0))(jnp.eye(len(varying)))
        return value, jax.tree.map(
            lambda slopes: sum(slopes[j] * changes[i] for j, i in enumerate(varying)),
            fusion_barrier(partials),
        )

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(derivative, symbolic_zeros=True)
    return wrapped


def _places(table: Array, row: Array) -> Array:
    """Where each case's own row lies in the flattened table, which XLA then need not transpose."""
    size = table[0].size
    return row * size + jnp.arange(size, dtype=jnp.int32).reshape(table.shape[1:])


def row_at(table: Array, row: Array) -> Array:
    """Each case's own row of `table`."""
    return fusion_barrier(table.ravel().at[_places(table, row)].get(mode="promise_in_bounds"))


def with_row(table: Array, row: Array, entry: Array) -> Array:
    places = table.ravel().at[_places(table, row)]
    return places.set(entry, mode="promise_in_bounds", unique_indices=True).reshape(table.shape)
