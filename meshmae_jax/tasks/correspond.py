"""Dense correspondence: the template's vertex for each vertex."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, Key

from meshmae_jax.models.flops import count_correspondence_flops
from meshmae_jax.models.spiral_networks import CorrespondenceNetwork, DescriptorEncoder
from meshmae_jax.models.transformer import Dense
from meshmae_jax.tasks.base import AttributeDescriptor, Losses, Metrics, ShapeSet
from meshmae_jax.tasks.geodesics import compute_geodesic_distances
from meshmae_jax.tasks.registered_task import RegisteredTask
from meshmae_jax.tasks.scores import collect_scores
from meshmae_jax.types import Codes, Params, Positions, RegisteredBatch
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.geometry.mesh import Attribute, Kind, Level, Mesh

LOGITS_PER_CHUNK = 2**22  # for each mesh
GEODESIC_THRESHOLDS = np.arange(26) / 100


@dataclasses.dataclass(frozen=True)
class Correspond(RegisteredTask):
    name = "correspond"
    output = AttributeDescriptor(Level.VERTEX, Kind.VERTEX_INDEX)
    module_type = CorrespondenceNetwork
    encoder_type = DescriptorEncoder
    # A vertex's label is its index, which per-vertex weights can store without looking at the geometry.
    controls: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "static": {"variant": "static"},
        "constant": {"constant_input": True},
    }

    dropout: float = 0.5
    vertices: int = 0  # how many of a mesh's vertices each step's loss samples; 0 for all

    @classmethod
    def compute_normalization(cls, sample: Float[np.ndarray, "meshes vertices 3"]) -> tuple[np.ndarray, np.ndarray]:
        """Uses one scale for all vertices, since statistics for each vertex would reveal its label."""
        return np.zeros((1, 3)), np.full((1, 1), np.sqrt(sample.var(axis=1).mean()))

    def normalize_positions(self, positions: Positions) -> Positions:
        return (positions - positions.mean(axis=1, keepdims=True)) / self.spec.position_scale

    def make_module_arguments(self, positions: Positions) -> tuple[Positions, Int[Array, "batch 1"]]:
        return self.normalize_positions(positions), jnp.zeros((len(positions), 1), jnp.int32)

    def count_forward_flops(self) -> float:
        return count_correspondence_flops(self.spec)

    @property
    def embedding_width(self) -> int:
        return self.spec.model.widths[0]

    def compute_embeddings(self, params: Params, batch: Positions) -> Codes:
        """Returns the mean of the vertices' descriptors."""
        return self.encode_positions(params, batch).mean(axis=1)

    def compute_outputs(self, params: Params, batch: Positions) -> Int[Array, "batch vertices"]:
        vertex_count = batch.shape[1]

        def find_best_match(descriptors: Float[Array, "batch width"]) -> Int[Array, " batch"]:
            logits: Any = Dense(vertex_count).apply({"params": params["head"]}, descriptors)
            return logits.argmax(axis=-1)

        descriptors = self.encode_positions(params, batch).swapaxes(0, 1)
        return jax.lax.map(find_best_match, descriptors, batch_size=LOGITS_PER_CHUNK // vertex_count).T

    def compute_losses(self, params: Params, batch: RegisteredBatch, keys: Key[Array, "rows 1"]) -> Losses:
        vertex_count = batch.positions.shape[1]
        query_count = min(self.vertices or vertex_count, vertex_count)

        def sample_queries(key: Key[Array, ""]) -> tuple[Int[Array, " queries"], Float[Array, "queries width"]]:
            """Draws one vertex from each of `query_count` equal index ranges, and its dropout mask."""
            vertex_key, dropout_key = jax.random.split(key)
            bounds = (jnp.arange(query_count + 1) * (vertex_count / query_count)).round().astype(jnp.int32)
            is_kept = jax.random.bernoulli(dropout_key, 1 - self.dropout, (query_count, self.embedding_width))
            return jax.random.randint(vertex_key, (query_count,), bounds[:-1], bounds[1:]), is_kept / (1 - self.dropout)

        query_indices, dropout_masks = jax.vmap(sample_queries)(keys[:, 0])
        network = CorrespondenceNetwork(self.spec, self.compute.dtype)
        positions = self.normalize_positions(batch.positions)
        logits: Any = network.apply({"params": params}, positions, query_indices, dropout_masks)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, query_indices)
        return {"loss": losses.mean(axis=1, keepdims=True)}

    def predict(self, variants: Sequence[Example], outputs: Sequence[Any]) -> Attribute:
        return Attribute(Level.VERTEX, Kind.VERTEX_INDEX, outputs[0])

    def evaluate(self, params: Params, shapes: ShapeSet, baseline: Any) -> Metrics:
        """`geodesic_curve` is the fraction of the matches within each threshold of the true vertex."""
        template = Mesh(self.spec.template.vertices, self.spec.template.faces)
        results = shapes.run(self.compute_outputs, params)
        predictions = {variants[0]["index"]: self.predict(variants, outputs).values for variants, outputs in results}
        matches = np.array(list(predictions.values()), np.int32).ravel()
        expected = np.arange(len(matches)) % len(template.vertices)
        distances = compute_geodesic_distances(template, expected, matches, GEODESIC_THRESHOLDS[-1])
        counts = shapes.sum_over_hosts(np.searchsorted(np.sort(distances), GEODESIC_THRESHOLDS, "right"))
        rows = (
            (index, {"accuracy": np.mean(values == np.arange(len(values))), "baseline_accuracy": 1 / len(values)})
            for index, values in predictions.items()
        )
        metrics = self.make_metrics(collect_scores(shapes, rows))
        curve = counts / (len(template.vertices) * len(shapes))
        return metrics._replace(values={**metrics.values, "geodesic_curve": curve})

    def describe_model(self) -> dict[str, Any]:
        return super().describe_model() | {"geodesic_thresholds": GEODESIC_THRESHOLDS.tolist()}
