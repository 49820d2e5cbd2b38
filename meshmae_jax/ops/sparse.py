"""Products with a sparse matrix whose structure is known at compile time.

A matrix is stored in ELLPACK format: each row has the same number of terms, and term j of row n has the value
`weights[n, j]` in column `indices[n, j]`. Features have the vertex axis first, so that each gather copies the channels
of a whole batch at once.
"""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

type SparseIndices = Int[np.ndarray, "rows terms"]
type VertexFeatures = Float[Array, "_ batch _"]  # (vertices, batch, channels)
type SparseWeights = Float[Array, "rows terms #batch"]
MAIN_PART_QUANTILE = 0.8  # the fraction of columns whose entries all fit in the main part of a transposed matrix


def take_rows(x: Array, indices: np.ndarray | Array) -> Array:
    """Returns `x[indices]`, without bounds checks."""
    return jnp.asarray(x).at[indices].get(mode="promise_in_bounds")


def sparse_matmul(
    indices: SparseIndices,
    weights: Float[Array | np.ndarray, "rows terms #batch"],
    x: Float[Array, "columns batch channels"],
) -> Float[Array, "rows batch channels"]:
    """Computes `y[n] = sum over j of weights[n, j] * x[indices[n, j]]` without materializing the gathered rows.

    For y = W x, the gradient is dx = W^T dy. Automatic differentiation would compute it with one scatter-add for
    each term. The custom gradient multiplies by the transposed matrix instead, which is several times as fast.
    """
    is_constant = isinstance(weights, np.ndarray)
    nonzero_mask = np.asarray(weights.any(axis=2)) if is_constant else np.ones(indices.shape, bool)

    @jax.custom_vjp
    def multiply(weights: Array, x: Array) -> Array:
        return _sum_gathered_rows(indices, weights, x)

    def run_forward(weights: Array, x: Array) -> tuple[Array, tuple[Array, Array]]:
        return _sum_gathered_rows(indices, weights, x), (weights, x)

    def run_backward(residuals: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
        weights, x = residuals
        x, dy = jax.lax.optimization_barrier((x, dy))  # otherwise XLA would store the forward pass's gathered rows
        dweights = _compute_weight_gradient(indices, weights, x, dy)
        dx = _multiply_transposed(indices, weights, nonzero_mask, dy, len(x))
        return dweights, dx

    multiply.defvjp(run_forward, run_backward)
    return multiply(jnp.asarray(weights), x)


def gather_rows(
    indices: Int[np.ndarray, " rows"], x: Float[Array, "columns batch channels"]
) -> Float[Array, "rows batch channels"]:
    """Returns `x[indices]`, with the faster gradient of `sparse_matmul`."""
    return sparse_matmul(indices[:, None], np.ones((len(indices), 1, 1), np.float32), x)


def _sum_gathered_rows(
    indices: SparseIndices, weights: SparseWeights, x: Float[Array, "columns batch channels"]
) -> Float[Array, "rows batch channels"]:
    """Computes the sparse product as an unrolled sum of its terms, which XLA fuses into one loop."""
    terms = (weights[:, term, :, None] * take_rows(x, columns) for term, columns in enumerate(indices.T))
    return jax.lax.optimization_barrier(functools.reduce(operator.add, terms).astype(x.dtype))


def _compute_weight_gradient(
    indices: SparseIndices,
    weights: SparseWeights,
    x: Float[Array, "columns batch channels"],
    dy: Float[Array, "rows batch channels"],
) -> SparseWeights:
    """Computes `dweights[n, j] = dy[n] . x[indices[n, j]]`, summed over the batch if the batch shares the weights."""
    summed_axes = (1, 2) if weights.shape[2] == 1 else 2
    dot_products = [(dy * take_rows(x, columns)).sum(summed_axes, jnp.float32) for columns in indices.T]
    return jnp.stack([product.reshape(len(dy), -1) for product in dot_products], axis=1).astype(weights.dtype)


def _multiply_transposed(
    indices: SparseIndices,
    weights: SparseWeights,
    nonzero_mask: Bool[np.ndarray, "rows terms"],
    dy: Float[Array, "rows batch channels"],
    column_count: int,
) -> Float[Array, "columns batch channels"]:
    """Computes W^T dy: `dx[c] = sum of weights[n, j] * dy[n]` over the entries (n, j) with `indices[n, j] == c`.

    The columns of W have different numbers of entries, so padding all rows of W^T to the longest would waste work.
    Instead W^T is split into two ELLPACK matrices. The main part has one row for each column, with that column's
    first entries. The overflow part has short rows with the remaining entries, and is scatter-added to the result.
    """
    # An entry is identified by its index in the flattened matrix. Sort them by column, and rank them in each column.
    entries = np.flatnonzero(nonzero_mask)[np.argsort(indices[nonzero_mask], kind="stable")]
    columns = indices.ravel()[entries]
    entry_counts = np.bincount(columns, minlength=column_count)
    column_starts = np.cumsum(entry_counts) - entry_counts
    ranks = np.arange(len(entries)) - column_starts[columns]

    padding_entry = indices.size  # one past the last entry, with a weight of 0
    entry_weights = jnp.pad(weights.reshape(indices.size, -1), ((0, 1), (0, 0)))

    def multiply_part(part_entries: np.ndarray, rows: np.ndarray, terms: np.ndarray, row_count: int) -> Array:
        """Multiplies `dy` by the matrix that has `part_entries[i]` as term `terms[i]` of row `rows[i]`."""
        entry_table = np.full((row_count, terms.max(initial=0) + 1), padding_entry, np.int32)
        entry_table[rows, terms] = part_entries
        dy_rows = np.minimum(entry_table // indices.shape[1], len(indices) - 1)  # each entry's row in W
        return _sum_gathered_rows(dy_rows, take_rows(entry_weights, entry_table), dy)

    main_width = max(1, int(np.quantile(entry_counts, MAIN_PART_QUANTILE)))
    is_main = ranks < main_width
    dx = multiply_part(entries[is_main], columns[is_main], ranks[is_main], column_count)
    if is_main.all():
        return dx

    overflow_width = max(2, main_width // 2)
    overflow_terms = (ranks[~is_main] - main_width) % overflow_width
    starts_row = overflow_terms == 0
    row_columns = columns[~is_main][starts_row]  # the column of W that each overflow row belongs to
    overflow = multiply_part(entries[~is_main], np.cumsum(starts_row) - 1, overflow_terms, len(row_columns))
    return dx.at[row_columns].add(overflow, mode="promise_in_bounds", indices_are_sorted=True)
