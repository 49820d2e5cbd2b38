"""Moves values between the faces and the vertices of patches, across the edges that patches share.

The faces or vertices of a patch are the first axis, so that each step within patches is one matrix product.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from meshmae_preprocess.patches import PATCH_FACES, VERTICES_PER_PATCH

type FaceValues = Float[Array, "64 rows length _channels"]
type VertexValues = Float[Array, "45 rows length _channels"]
type VertexIds = Int[Array, "rows length 45"]

INCIDENCE = np.eye(VERTICES_PER_PATCH, dtype=np.float32)[PATCH_FACES].sum(axis=1)  # (faces, vertices)
MIN_SQUARED_LENGTH = 1e-12


def average_faces_at_vertices(values: FaceValues, vertex_ids: VertexIds) -> VertexValues:
    patch_sums = _sum_incident(values, at_faces=False).astype(jnp.float32)
    patch_counts = jnp.broadcast_to(INCIDENCE.sum(axis=0)[:, None, None, None], (*patch_sums.shape[:3], 1))
    means = _sum_over_copies(patch_sums, vertex_ids) / _sum_over_copies(patch_counts, vertex_ids)
    return means.astype(values.dtype)


def average_vertices_at_faces(values: VertexValues) -> FaceValues:
    return _sum_incident(values / 3, at_faces=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _sum_incident(
    values: Float[Array, "_elements rows length channels"], at_faces: bool
) -> Float[Array, "_ rows length channels"]:
    """Sums the values of each face's vertices, or of each vertex's faces in its patch."""
    return jnp.tensordot((INCIDENCE if at_faces else INCIDENCE.T).astype(values.dtype), values, 1)


# The automatic gradient transposes both the operand and the result, which takes longer than the product.
_sum_incident.defvjp(
    lambda values, at_faces: (_sum_incident(values, at_faces), None),
    lambda at_faces, _, gradient: (_sum_incident(gradient, not at_faces),),
)


def _sum_over_copies(values: VertexValues, vertex_ids: VertexIds) -> VertexValues:
    def sum_in_row(row_values: Array, row_ids: Array) -> Array:
        totals = jnp.zeros((row_ids.size, values.shape[-1])).at[row_ids.T].add(row_values, mode="promise_in_bounds")
        return totals.at[row_ids.T].get(mode="promise_in_bounds")

    return jax.vmap(sum_in_row, (1, 0), 1)(values, vertex_ids)


def compute_curvatures(offsets: VertexValues, normals: FaceValues, vertex_ids: VertexIds) -> FaceValues:
    """Returns the least, mean and greatest normal curvature along each face's edges; positive where it is convex."""
    vertex_normals = average_faces_at_vertices(normals, vertex_ids)
    vertex_normals *= jax.lax.rsqrt(jnp.square(vertex_normals).sum(-1, keepdims=True) + MIN_SQUARED_LENGTH)
    curvatures = []
    for start, end in zip(PATCH_FACES.T, np.roll(PATCH_FACES.T, 1, axis=0), strict=True):
        edges, changes = offsets[end] - offsets[start], vertex_normals[end] - vertex_normals[start]
        curvatures.append((edges * changes).sum(-1) / (jnp.square(edges).sum(-1) + MIN_SQUARED_LENGTH))
    a, b, c = curvatures
    return jnp.stack([jnp.minimum(jnp.minimum(a, b), c), (a + b + c) / 3, jnp.maximum(jnp.maximum(a, b), c)], axis=-1)
