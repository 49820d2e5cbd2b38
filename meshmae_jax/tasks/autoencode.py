"""A shape model: a spiral autoencoder of registered meshes."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from meshmae_jax.data.alignment import estimate_outlier_transform
from meshmae_jax.models.flops import count_spiral_autoencoder_flops
from meshmae_jax.models.spiral_networks import Autoencoder, Decoder, Encoder
from meshmae_jax.spec import Spec
from meshmae_jax.tasks.base import AttributeDescriptor, Losses, Metrics, ShapeSet, SpecRequest
from meshmae_jax.tasks.metrics import ErrorAccumulator
from meshmae_jax.tasks.registered_task import RegisteredTask
from meshmae_jax.tasks.scores import collect_scores
from meshmae_jax.types import Codes, Params, Positions, RegisteredBatch
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Attribute, Kind, Level, Vertices
from meshmae_preprocess.geometry.procrustes import Transform

CODES_FILE = "codes.json"
MIN_RELATIVE_SCALE = 0.02  # of the mean scale, for a vertex that hardly moves
MIN_RELATIVE_VARIATION = 1e-6  # of the shape's size; less is rounding error


class Autoencode(RegisteredTask):
    name = "autoencode"
    output = AttributeDescriptor(Level.VERTEX, Kind.POSITION)
    module_type = Autoencoder
    encoder_type = Encoder
    baseline_name: ClassVar[str] = "pca"  # the prefix of the baseline's metrics

    @classmethod
    def make_spec(cls, request: SpecRequest) -> Spec:
        if request.model_overrides.get("constant_input"):
            raise InputError(f"model.constant_input is a control for correspondence, and does not apply to {cls.name}")
        return super().make_spec(request)

    @classmethod
    def compute_normalization(cls, sample: Float[np.ndarray, "meshes vertices 3"]) -> tuple[np.ndarray, np.ndarray]:
        """Standardizes each coordinate of each vertex."""
        mean, variances = sample.mean(axis=0), sample.var(axis=0)
        overall_std = np.sqrt(variances.mean())
        if overall_std <= MIN_RELATIVE_VARIATION * np.sqrt(mean.var(axis=0).mean()):
            raise InputError("the training meshes all have the same shape, so there is no variation to model")
        return mean, np.sqrt(variances) + MIN_RELATIVE_SCALE * overall_std

    def estimate_transform(self, positions: Vertices) -> Transform:
        if "alignment" in self.spec.arrays:
            return super().estimate_transform(positions)
        return estimate_outlier_transform(positions, self.spec.position_mean, self.spec.position_scale)

    def make_module_arguments(self, positions: Positions) -> tuple[Positions]:
        return (self.normalize_positions(positions),)

    def count_forward_flops(self) -> float:
        return count_spiral_autoencoder_flops(self.spec)

    @property
    def embedding_width(self) -> int:
        return self.spec.model.latent

    def compute_embeddings(self, params: Params, batch: Positions) -> Codes:
        return self.encode_positions(params, batch)

    def decode_codes(self, params: Params, codes: Codes) -> Positions:
        normalized: Any = Decoder(self.spec, self.compute.dtype).apply({"params": params["decoder"]}, codes)
        return normalized * self.spec.position_scale + self.spec.position_mean

    def compute_outputs(self, params: Params, batch: Positions) -> Positions:
        return self.decode_codes(params, self.encode_positions(params, batch))

    def compute_losses(self, params: Params, batch: RegisteredBatch, keys: Key[Array, "rows 1"]) -> Losses:
        differences = self.compute_outputs(params, batch.positions) - batch.positions
        return {"loss": jnp.abs(differences).mean((1, 2))[:, None] / self.spec.position_std}

    def predict(self, variants: Sequence[Example], outputs: Sequence[Any]) -> Attribute:
        """Returns the reconstruction in the file's own frame and units."""
        return Attribute(Level.VERTEX, Kind.POSITION, variants[0]["transform"].apply_inverse(outputs[0]))

    def fit_baseline(self, train_shapes: ShapeSet) -> tuple[np.ndarray, np.ndarray]:
        return train_shapes.compute_pca(self.spec.model.latent)

    def evaluate(self, params: Params, shapes: ShapeSet, baseline: tuple[np.ndarray, np.ndarray]) -> Metrics:
        """Measures in the aligned frame, so that the errors of files in different units are comparable."""
        mean, components = baseline
        model_errors, baseline_errors, rows = ErrorAccumulator(), ErrorAccumulator(), []
        for [example], [reconstruction] in shapes.run(self.compute_outputs, params):
            centred = (example["positions"] - mean).ravel()
            differences = reconstruction - example["positions"]
            baseline_differences = (components @ (centred @ components) - centred).reshape(-1, 3)
            model_errors.add_differences(differences)
            baseline_errors.add_differences(baseline_differences)
            errors = np.linalg.norm([differences, baseline_differences], axis=2).mean(axis=1)
            rows.append((example["index"], {"error_mean": errors[0], f"{self.baseline_name}_error_mean": errors[1]}))
        baseline_summary = baseline_errors.summarize(shapes.sum_over_hosts)
        baseline_values = {f"{self.baseline_name}_{name}": value for name, value in baseline_summary.items()}
        return Metrics(
            model_errors.summarize(shapes.sum_over_hosts), baseline_values, scores=collect_scores(shapes, rows)
        )

    def describe_model(self) -> dict[str, Any]:
        pca_parameters = (self.spec.model.latent + 1) * self.spec.template.vertices.size
        return super().describe_model() | {"pca_parameters": pca_parameters}

    def summarize_training_set(self, params: Params, train_shapes: ShapeSet) -> dict[str, dict[str, Any]]:
        """Fits the Gaussian that sampling draws codes from."""
        first_moment, second_moment = np.zeros(self.embedding_width), np.zeros((self.embedding_width,) * 2)
        for _, [code] in train_shapes.run(self.compute_embeddings, params):
            first_moment += code
            second_moment += np.outer(code.astype(float), code)
        mean = train_shapes.sum_over_hosts(first_moment) / len(train_shapes)
        covariance = train_shapes.sum_over_hosts(second_moment) / len(train_shapes) - np.outer(mean, mean)
        return {CODES_FILE: {"mean": mean.tolist(), "covariance": covariance.tolist()}}
