"""The spiral convolution and the learnable pooling, as pure functions of features with the vertex axis first."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from meshmae_jax.ops.sparse import gather_rows, sparse_matmul, take_rows
from meshmae_preprocess.hierarchy import Pooling

type Kernel = Float[Array, "kernel_size inputs outputs"]
VECTOR_WIDTH = 8  # float32 values in a CPU's vector register
MIN_DENSE_RATIO = 1 / 12  # if spirals cover this fraction of the mesh, pooling is faster as a dense product


def unpool(x: Float[Array, "coarse batch channels"], pooling: Pooling) -> Float[Array, "fine batch channels"]:
    """Interpolates each vertex of the finer level from three vertices of the coarser level."""
    return sparse_matmul(pooling.corners, pooling.weights[..., None], x)


def convolve(
    x: Float[Array, "sources batch inputs"],
    spirals: Int[np.ndarray, "vertices kernel_size"],
    kernel: Kernel,
    unpooling: Pooling | None = None,
) -> Float[Array, "vertices batch outputs"]:
    """Computes `y[n] = sum over k of x[spirals[n, k]] @ kernel[k]`, after unpooling `x` if `unpooling` is given.

    Gathering vertices commutes with multiplying channels. For each k, gathering first stores `vertices * inputs`
    values, and multiplying first stores `sources * outputs`, so the order with fewer values is used.

    Unpooling is linear too. With `unpooled[v] = sum over c of weights[v, c] * x[corners[v, c]]` and s = spirals[n, k],

        y[n] = sum over k and c of weights[s, c] * (x @ kernel[k])[corners[s, c]].

    So the dense product can run on the coarser level, which has a quarter of the vertices.
    """
    _, input_count, output_count = kernel.shape
    if unpooling is None and len(spirals) * input_count < len(x) * output_count:
        return _gather_then_multiply(x, spirals, kernel)
    if unpooling is None:
        source_indices, weights = spirals[..., None], np.ones((*spirals.shape, 1), np.float32)
    else:
        source_indices, weights = unpooling.corners[spirals], unpooling.weights[spirals]
    if output_count < min(x.shape[1], VECTOR_WIDTH):
        return _multiply_then_gather_batch_last(x, source_indices, weights, kernel)
    return _multiply_then_gather(x, source_indices, weights, kernel)


def _gather_then_multiply(
    x: Float[Array, "sources batch inputs"], spirals: Int[np.ndarray, "vertices kernel_size"], kernel: Kernel
) -> Float[Array, "vertices batch outputs"]:
    """Concatenates the features along each spiral, and multiplies them by the flattened kernel (im2col)."""
    (kernel_size, input_count, output_count), batch_size = kernel.shape, x.shape[1]
    gathered = gather_rows(spirals.ravel(), x).reshape(-1, kernel_size, batch_size, input_count)
    concatenated = gathered.swapaxes(1, 2).reshape(-1, kernel_size * input_count)
    return (concatenated @ kernel.reshape(-1, output_count)).reshape(-1, batch_size, output_count)


def _multiply_then_gather(
    x: Float[Array, "sources batch inputs"],
    source_indices: Int[np.ndarray, "vertices kernel_size corners"],
    weights: Float[np.ndarray, "vertices kernel_size corners"],
    kernel: Kernel,
) -> Float[Array, "vertices batch outputs"]:
    """Multiplies every source vertex by every `kernel[k]`, and sums the products that each vertex needs."""
    (kernel_size, input_count, output_count), (source_count, batch_size, _) = kernel.shape, x.shape
    # Row `k * source_count + v` of `products` is `x[v] @ kernel[k]`.
    repeated_x = jnp.broadcast_to(x.reshape(-1, input_count), (kernel_size, source_count * batch_size, input_count))
    products = (repeated_x @ kernel).reshape(-1, batch_size, output_count)
    row_offsets = source_count * np.arange(kernel_size, dtype=np.int32)
    product_rows = (source_indices + row_offsets[:, None]).reshape(len(source_indices), -1)
    return sparse_matmul(product_rows, weights.reshape(*product_rows.shape, 1), products)


def _multiply_then_gather_batch_last(
    x: Float[Array, "sources batch inputs"],
    source_indices: Int[np.ndarray, "vertices kernel_size corners"],
    weights: Float[np.ndarray, "vertices kernel_size corners"],
    kernel: Kernel,
) -> Float[Array, "vertices batch outputs"]:
    """Is equivalent to `_multiply_then_gather`, but vectorizes over the batch, for when the outputs are too few.

    Each pair of a vertex and an output channel is one row of the sparse product, whose channels are the batch.
    """
    (kernel_size, input_count, output_count), (source_count, batch_size, _) = kernel.shape, x.shape
    # Row `(k * output_count + o) * source_count + v` of `products` is channel o of `x[v] @ kernel[k]`.
    kernel_rows = kernel.swapaxes(1, 2).reshape(-1, input_count)
    products = (kernel_rows @ x.reshape(-1, input_count).T).reshape(-1, 1, batch_size)
    kernel_row_indices = np.arange(kernel_size * output_count, dtype=np.int32).reshape(kernel_size, output_count)
    row_offsets = source_count * kernel_row_indices.T
    product_rows = source_indices[:, None] + row_offsets[..., None]  # (vertices, outputs, kernel_size, corners)
    product_rows = product_rows.reshape(len(source_indices) * output_count, -1)
    row_weights = weights.repeat(output_count, axis=0).reshape(*product_rows.shape, 1)
    return sparse_matmul(product_rows, row_weights, products).reshape(-1, output_count, batch_size).swapaxes(1, 2)


def average_along_spirals(
    values: Float[Array, "vertices batch"], spirals: Int[np.ndarray, "vertices length"]
) -> Float[Array, "vertices batch"]:
    """Returns the mean of `values` over each vertex's spiral."""
    spiral_length = spirals.shape[1]
    if (ranks := _make_dense_ranks(spirals)) is not None:
        return jnp.matmul(ranks < spiral_length, values, precision="highest") / spiral_length
    weights = np.full((*spirals.shape, 1), 1 / spiral_length, np.float32)
    return sparse_matmul(spirals, weights, values[..., None])[..., 0]


def pool_along_spirals(
    x: Float[Array, "vertices batch channels"],
    spirals: Int[np.ndarray, "vertices length"],
    lengths: Float[Array, "vertices batch"],
) -> Float[Array, "vertices batch channels"]:
    """Sums the first `1 + lengths` vertices of each spiral, with a fractional weight for the last of them.

    That is `y[n] = sum over k of clip(lengths[n] + 1 - k, 0, 1) * x[spirals[n, k]]`. Only the weight at
    k = floor(lengths[n]) + 1 is not clipped, so the derivative of y[n] by lengths[n] is that one vertex's features.
    The sum is therefore computed with constant lengths, and a term with the value 0 supplies the derivative.
    """
    constant_lengths, spiral_length, batch_size = jax.lax.stop_gradient(lengths), spirals.shape[1], x.shape[1]
    if (ranks := _make_dense_ranks(spirals)) is not None:
        weights = jnp.clip(constant_lengths.T[..., None] + 1 - ranks.astype(np.float32), 0, 1).astype(x.dtype)
        pooled = (weights @ x.swapaxes(0, 1)).swapaxes(0, 1)
    else:
        weights = jnp.clip(constant_lengths[:, None] + 1 - np.arange(spiral_length)[:, None], 0, 1)
        pooled = sparse_matmul(spirals, weights, x)

    boundary_ranks = jnp.minimum(constant_lengths.astype(jnp.int32) + 1, spiral_length - 1)
    boundary_vertices = jnp.take_along_axis(spirals, boundary_ranks, axis=1)
    flat_indices = boundary_vertices * batch_size + np.arange(batch_size)
    derivative = jax.lax.stop_gradient(take_rows(x.reshape(-1, x.shape[2]), flat_indices))
    return pooled + ((lengths - constant_lengths)[..., None] * derivative).astype(x.dtype)


def _make_dense_ranks(spirals: Int[np.ndarray, "vertices length"]) -> Int[np.ndarray, "vertices vertices"] | None:
    """Returns `ranks[n, v]`, the index of vertex v in the spiral of n, or the spiral's length if v is not in it.

    Returns None if a sparse product is faster, or if a spiral repeats a vertex, which one rank cannot represent.
    """
    vertex_count, spiral_length = spirals.shape
    if spiral_length < MIN_DENSE_RATIO * vertex_count:
        return None
    ranks = np.full((vertex_count, vertex_count), spiral_length, np.int32)
    ranks[np.arange(vertex_count)[:, None], spirals] = np.arange(spiral_length)
    return ranks if (ranks < spiral_length).sum() == spirals.size else None
