"""Embeds the shapes of a dataset, divided between the hosts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, Float

from meshmae_jax.evaluation.evaluator import DatasetShapes
from meshmae_jax.models.meshmae import Encoder, compute_layer_tokens, pool_tokens
from meshmae_jax.tasks.base import BatchFunction
from meshmae_jax.tasks.patch_task import PatchTask
from meshmae_jax.types import Batch, Params

MAX_GATHERED_VALUES = 2**24  # in one exchange between hosts, which passes through the devices' memory


def make_embedding_function(task: PatchTask, all_layers: bool = False) -> BatchFunction:
    """Returns a function whose output for a mesh is (layers, width), for every block or for the last alone."""

    def compute_embeddings(params: Params, batch: Batch) -> Float[Array, "rows segments layers width"]:
        layers = compute_layer_tokens(Encoder(task.spec, task.compute), params["encoder"], task.inputs(batch))
        pooled = [pool_tokens(tokens, batch.segments, batch.example_ids.shape[1], task.spec) for tokens in layers]
        return jnp.stack(pooled if all_layers else pooled[-1:], axis=2)

    return compute_embeddings


def embed_shapes(
    function: BatchFunction, params: Params, shapes: DatasetShapes, width: int, max_variants: int | None = None
) -> Float[np.ndarray, "shapes width"]:
    """Returns each shape's mean output over its variants, flattened to `width` values, on every host."""
    host_count = jax.process_count()
    # Shape i belongs to host i % host_count.
    embeddings = np.zeros((-(-len(shapes) // host_count), host_count, width), np.float32)
    for variants, outputs in shapes.run(function, params, max_variants=max_variants):
        embeddings[divmod(variants[0]["index"], host_count)] = np.mean(outputs, axis=0).ravel()
    block_length = max(1, MAX_GATHERED_VALUES // (host_count * width))
    for start in range(0, len(embeddings), block_length) if host_count > 1 else ():
        block = embeddings[start : start + block_length]
        block[:] = np.swapaxes(multihost_utils.process_allgather(block[:, jax.process_index()]), 0, 1)
    return embeddings.reshape(-1, width)[: len(shapes)]
