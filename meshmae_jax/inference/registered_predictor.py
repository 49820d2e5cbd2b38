"""A trained spiral network, applied to meshes that have its template's topology."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from meshmae_jax.evaluation.batch_runner import FixedBatchRunner
from meshmae_jax.evaluation.pca import compute_pca
from meshmae_jax.inference.predictor import InferenceResult, Predictor
from meshmae_jax.inference.preparation import MeshLike, PreparedMesh, prepare_registered_mesh
from meshmae_jax.tasks.autoencode import CODES_FILE, Autoencode
from meshmae_jax.tasks.pca import MAX_DEFAULT_COMPONENTS, Pca
from meshmae_jax.tasks.registered_task import MAX_SAMPLE_SIZE, MAX_SAMPLE_VERTICES, MIN_SAMPLE_SIZE, RegisteredTask
from meshmae_jax.training.pretrained import read_run_file
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Mesh
from meshmae_preprocess.template import validate_registered_mesh

MIN_RELATIVE_DEVIATION = 1e-4  # of the first component's; less is rounding error


class SpiralPredictor(Predictor):
    """Each mesh is first aligned to the training set."""

    task: RegisteredTask

    def stream_pooled_lengths(self, meshes: Iterable[MeshLike]) -> Iterator[InferenceResult]:
        """Each value maps an adaptive layer's path to the number of spiral entries that each of its vertices sums."""
        if self.task.is_closed_form or self.spec.model.variant == "static" or not self.spec.model.pooling:
            raise InputError("this run has no learnable pooling, so every vertex's receptive field is fixed")
        return self._stream(self.task.compute_pooled_lengths, lambda _, outputs: outputs[0], meshes)

    def _get_preparation(self, per_face: bool) -> Callable[[MeshLike], PreparedMesh]:
        return prepare_registered_mesh

    def _validate_prepared(self, prepared: PreparedMesh) -> None:
        assert prepared.file is not None
        validate_registered_mesh(prepared.file, self.spec.template)


class ShapeModel(SpiralPredictor):
    """A spiral autoencoder or PCA. `embed` returns its codes, and decoded meshes have the mean shape's pose."""

    task: Autoencode

    def decode(self, codes: ArrayLike) -> list[Mesh]:
        """Returns a mesh with the template's faces for each row of `codes`, (meshes, latent) or (latent,)."""
        return list(self.stream_decoded(codes))

    def interpolate(self, first: MeshLike, last: MeshLike, steps: int = 5) -> list[Mesh]:
        """Returns `steps` meshes along the line from the code of `first` to that of `last`, both included."""
        first_code, last_code = self.embed([first, last])
        return self.decode(np.linspace(first_code, last_code, steps))

    def sample(self, count: int, seed: int = 0) -> list[Mesh]:
        """Returns `count` new meshes, from the Gaussian that fits the training meshes' codes."""
        return self.decode(self.sample_codes(count, seed))

    def sample_codes(self, count: int, seed: int = 0) -> Float[np.ndarray, "count latent"]:
        return np.random.default_rng(seed).multivariate_normal(*self._read_code_gaussian(), count)

    def compute_linear_model(self) -> tuple[Mesh, Float[np.ndarray, "vertices 3 components"]]:
        """Returns the mean shape and the principal components, each scaled to one standard deviation.

        Those of a spiral network are the components of the shapes that it generates. There are more of them than it
        has latent dimensions, since they span a curved manifold.
        """
        template = self.spec.template
        if isinstance(self.task, Pca):
            mean, directions = (self.params["encoder"][name].astype(float) for name in ("mean", "components"))
            deviations = np.sqrt(np.maximum(self._read_code_gaussian()[1].diagonal(), 0))
        else:
            count = int(np.clip(MAX_SAMPLE_VERTICES // len(template.vertices), MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE))
            shapes = np.array([mesh.vertices for mesh in self.stream_decoded(self.sample_codes(count))], float)
            component_count = max(MAX_DEFAULT_COMPONENTS, self.embedding_width)
            mean, directions = compute_pca(lambda: [shapes], count, len(template.vertices), component_count)
            deviations = ((shapes - mean).reshape(count, -1) @ directions).std(axis=0)
        is_varying = deviations > MIN_RELATIVE_DEVIATION * deviations.max()
        return Mesh(mean, template.faces), (directions * deviations)[:, is_varying].reshape(len(mean), 3, -1)

    def stream_aligned_positions(self, meshes: Iterable[MeshLike]) -> Iterator[InferenceResult]:
        """Each value is the mesh's vertices in the mean shape's frame."""
        for result, variants in self._prepare_meshes(prepare_registered_mesh, meshes):
            yield result if result.failure else result._replace(value=variants[0]["positions"])

    def stream_decoded(self, codes: ArrayLike) -> Iterator[Mesh]:
        table = np.atleast_2d(codes)
        if table.shape[1:] != (self.embedding_width,) or table.dtype.kind not in "fiu" or not np.isfinite(table).all():
            raise InputError(
                f"codes must be finite numbers of shape (n, {self.embedding_width}), not {table.dtype} {table.shape}"
            )
        results = self._decoder((None, [{"code": code}]) for code in table)
        return (Mesh(vertices, self.spec.template.faces) for _, _, [vertices] in results)

    def _read_code_gaussian(self) -> tuple[Float[np.ndarray, " latent"], Float[np.ndarray, "latent latent"]]:
        try:
            gaussian = json.loads(read_run_file(self.checkpoint, CODES_FILE))
        except (FileNotFoundError, ValueError) as error:
            raise InputError(f"the run's {CODES_FILE} is missing or corrupt; run the training command again") from error
        return np.array(gaussian["mean"]), np.array(gaussian["covariance"])

    @functools.cached_property
    def _decoder(self) -> FixedBatchRunner:
        return FixedBatchRunner(self.task.decode_codes, self.params, field="code")


def require_shape_model(predictor: Predictor, command: str) -> ShapeModel:
    if not isinstance(predictor, ShapeModel):
        raise InputError(f"{command} needs a shape model, and this model is a run of {predictor.spec.task}")
    return predictor
