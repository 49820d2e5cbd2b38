"""Muon (Jordan et al. 2024): Nesterov momentum, orthogonalized by a Newton-Schulz iteration.

The result is that of `optax.contrib.muon` with `consistent_rms=0.2`. It takes less work because matrices of one shape
are stacked, each device iterates on a part of each stack, and wide matrices are iterated through their Gram matrix.
Where that is still much of a step, blocks of rows are orthogonalized separately, which is an approximation.
"""

import collections
import math
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from meshmae_jax.types import Params

MOMENTUM_DECAY = 0.95
COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # a, b and c of the polynomial p(A) = a + b A + c A^2
ITERATIONS = 5
EPSILON = 1e-8
UPDATE_RMS = 0.2  # that of a typical AdamW update, so that one learning rate suits both (Liu et al. 2025)
MAX_COST_FRACTION, MIN_BLOCK_SIZE = 0.15, 64

type MatrixStack = Float[Array, "matrices short long"]


@flax.struct.dataclass
class MuonState:
    """Checkpoints store the leaves by position, so they are those of `optax.contrib.muon`, in the same order."""

    unused_counts: tuple[Any, Any]
    count: Any  # as in any pytree, a leaf may be an array, its shape or its sharding
    momentum: Params
    unused_coefficients: Any
    dtype: DTypeLike = flax.struct.field(pytree_node=False)
    block_size: int = flax.struct.field(pytree_node=False)


def make_muon(
    schedule: optax.Schedule, weight_decay: float, dtype: DTypeLike, block_size: int = 0
) -> optax.GradientTransformation:
    """Returns Muon for a tree of matrices. It iterates in `dtype`, and its state and updates are float32.

    Unless `block_size` is 0, the short axis of each matrix is split into equal blocks of at most that size.
    """

    def init_state(params: Params) -> MuonState:
        zero = jnp.zeros((), jnp.int32)
        unused_counts = jnp.zeros_like(zero), jnp.zeros_like(zero)
        return MuonState(unused_counts, zero, optax.tree.zeros_like(params), jnp.array(COEFFICIENTS), dtype, block_size)

    def compute_updates(gradients: Params, state: MuonState, _: object = None) -> tuple[Params, MuonState]:
        count = optax.safe_increment(state.count)
        momentum = optax.tree.update_moment(gradients, state.momentum, MOMENTUM_DECAY, 1)
        # Nesterov's variant applies the moving average once more, here with Adam's bias correction of both terms.
        lookahead = optax.tree.update_moment(
            optax.tree.bias_correction(gradients, MOMENTUM_DECAY, count),
            optax.tree.bias_correction(momentum, MOMENTUM_DECAY, count + 1),
            MOMENTUM_DECAY,
            1,
        )
        matrices, structure = jax.tree.flatten(lookahead)
        updates = jax.tree.unflatten(structure, _orthogonalize_matrices(matrices, dtype, block_size))
        return updates, state.replace(count=count, momentum=momentum)  # type: ignore[attr-defined]

    return optax.chain(
        optax.GradientTransformation(init_state, compute_updates),  # type: ignore[arg-type]
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(schedule),
    )


def count_muon_flops(optimizer_state: object) -> int:
    """Returns the FLOPs of Muon's matrix products in one step, which is 0 for the state of another optimizer."""
    flops = 0
    for state in jax.tree.leaves(optimizer_state, is_leaf=lambda node: isinstance(node, MuonState)):
        for matrix in jax.tree.leaves(state.momentum) if isinstance(state, MuonState) else ():
            flops += _count_matrix_flops(min(matrix.shape), max(matrix.shape), state.dtype, state.block_size)
    return flops


def choose_block_size(width: int, depth: int, model_flops: float) -> int:
    """Returns the largest block size at which a Transformer's Muon costs at most MAX_COST_FRACTION of `model_flops`."""

    def count_flops(block_size: int) -> int:  # a Transformer block has the weights of four matrices of this shape
        return 4 * depth * _count_matrix_flops(width, 3 * width, jnp.float32, block_size)

    block_size = width
    while block_size // 2 >= MIN_BLOCK_SIZE and count_flops(block_size) > MAX_COST_FRACTION * model_flops:
        block_size //= 2
    return block_size if block_size < width else 0


def _count_matrix_flops(short: int, long: int, dtype: DTypeLike, block_size: int) -> int:
    block_rows = _choose_block_rows(short, block_size)
    pass_length = _choose_pass_length(block_rows, long, dtype)
    return short // block_rows * (ITERATIONS // pass_length) * _count_pass_flops(block_rows, long, pass_length)


def _choose_block_rows(short: int, block_size: int) -> int:
    return max(rows for rows in range(1, min(short, block_size or short) + 1) if short % rows == 0)


def _orthogonalize_matrices(matrices: list[Array], dtype: DTypeLike, block_size: int) -> list[Array]:
    """Returns each matrix with singular values near 1, scaled to entries with a root mean square of UPDATE_RMS."""
    indices_by_shape = collections.defaultdict(list)
    for index, matrix in enumerate(matrices):
        indices_by_shape[min(matrix.shape), max(matrix.shape)].append(index)

    def transpose_if_tall(matrix: Array, index: int) -> Array:
        row_count, column_count = matrices[index].shape
        return matrix.T if row_count > column_count else matrix

    results = {}
    for (short, long), indices in indices_by_shape.items():
        stack = jnp.stack([transpose_if_tall(matrices[index], index) for index in indices])
        blocks = stack.reshape(-1, _choose_block_rows(short, block_size), long)
        orthogonal_stack = _orthogonalize_sharded(blocks, dtype).reshape(stack.shape)
        scale = UPDATE_RMS * math.sqrt(long)  # the entries of a semi-orthogonal matrix have a mean square of 1 / long
        for index, matrix in zip(indices, jnp.unstack(orthogonal_stack), strict=True):
            results[index] = scale * transpose_if_tall(matrix, index).astype(jnp.float32)
    return [results[index] for index in range(len(matrices))]


def _orthogonalize_sharded(stack: MatrixStack, dtype: DTypeLike) -> MatrixStack:
    """Divides the matrices among the devices of the current device mesh, and orthogonalizes each on one device."""
    device_count, matrix_count = jax.sharding.get_abstract_mesh().size, len(stack)
    if device_count <= 1:
        return orthogonalize(stack, dtype)
    # Padding a stack of 12 matrices to a pod's 256 devices would multiply the communication. So the stack is split
    # into the fewest shards that minimize the work of a device, and groups of devices repeat that work.
    divisors = [count for count in range(1, device_count + 1) if device_count % count == 0]
    shard_count = min(divisors, key=lambda count: math.ceil(matrix_count / count))
    padded_stack = jnp.pad(stack, ((0, -matrix_count % shard_count), (0, 0), (0, 0)))
    device_mesh = AbstractMesh((device_count // shard_count, shard_count), ("replica", "shard"), (AxisType.Auto,) * 2)
    with jax.sharding.use_abstract_mesh(device_mesh):
        padded_stack = jax.lax.with_sharding_constraint(padded_stack, PartitionSpec("shard"))
        padded_stack = jax.lax.with_sharding_constraint(orthogonalize(padded_stack, dtype), PartitionSpec("shard"))
    return padded_stack[:matrix_count]


def orthogonalize(stack: MatrixStack, dtype: DTypeLike) -> MatrixStack:
    """Moves the singular values of each matrix X toward 1 by iterating X <- p(X X^T) X. The result has `dtype`."""
    norms = jnp.linalg.norm(stack, axis=(1, 2), keepdims=True)
    stack = (stack / (norms + EPSILON)).astype(dtype)  # the iteration requires singular values of at most 1
    pass_length = _choose_pass_length(stack.shape[1], stack.shape[2], dtype)
    # The rounding of float32 products on accelerators would make the iteration on the Gram matrix diverge.
    with jax.default_matmul_precision("highest" if stack.dtype == jnp.float32 else "default"):
        for _ in range(ITERATIONS // pass_length):
            stack = _run_newton_schulz_pass(stack, pass_length)
    return stack


def _run_newton_schulz_pass(stack: MatrixStack, iterations: int) -> MatrixStack:
    """Runs `iterations` iterations, with only two products that involve the long axis.

    With the Gram matrix A = X X^T and the symmetric P = p(A), one iteration gives X' = P X, and therefore
    A' = P A P. So the iterations need only the small square A, and the product of all P is applied to X at the end.
    """
    a, b, c = COEFFICIENTS
    identity = jnp.eye(stack.shape[1], dtype=stack.dtype)
    gram = jnp.einsum("mik,mjk->mij", stack, stack)
    polynomial = transform = a * identity + b * gram + c * (gram @ gram)
    for _ in range(iterations - 1):
        gram = polynomial @ gram @ polynomial
        polynomial = a * identity + b * gram + c * (gram @ gram)
        transform = polynomial @ transform
    return transform @ stack


def _count_pass_flops(short: int, long: int, iterations: int) -> int:
    square_products = 1 + 4 * (iterations - 1)
    return 2 * short**2 * (2 * long + square_products * short)


def _choose_pass_length(short: int, long: int, dtype: DTypeLike) -> int:
    """Returns the number of iterations between two computations of the Gram matrix from X: 1 or all of them.

    Each iteration multiplies the Gram matrix's rounding errors by up to a^2 = 12, which only float32 tolerates.
    """
    is_cheaper = _count_pass_flops(short, long, ITERATIONS) < ITERATIONS * _count_pass_flops(short, long, 1)
    return ITERATIONS if is_cheaper and jnp.dtype(dtype) == jnp.float32 else 1
