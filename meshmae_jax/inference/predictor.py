"""What every trained model offers. It needs its checkpoint and nothing else."""

import abc
import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float

from meshmae_jax.architecture import Architecture
from meshmae_jax.data.prefetch import prefetch
from meshmae_jax.evaluation.batch_runner import BatchRunner, make_batch_runner
from meshmae_jax.inference.preparation import MeshLike, PreparedMesh
from meshmae_jax.program_cache import trace_once
from meshmae_jax.spec import SEARCH_ITEM
from meshmae_jax.tasks.base import BatchFunction, Task
from meshmae_jax.training.checkpoints import check_shapes
from meshmae_jax.training.pretrained import compute_params_fingerprint
from meshmae_jax.types import Params
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.errors import InputError, format_error
from meshmae_preprocess.geometry.mesh import Attribute, Kind, Level, Mesh, MeshFile
from meshmae_preprocess.worker_pool import WorkerFailure, WorkerPool, count_available_cores

type Combine = Callable[[Sequence[Example], list[Any]], Any]
type ColumnValues = Mapping[str, Iterable[Any]]
type PreparedMeshes = Iterator[tuple[InferenceResult, Sequence[Example]]]

FLAG_FIELD = "is_out_of_distribution"  # of a mesh's first variant


class InferenceResult(NamedTuple):
    """A model's output for one mesh, or the cause of its failure."""

    file: MeshFile | None
    value: Any = None
    failure: str = ""


class Predictor(abc.ABC):
    """A trained model.

    The methods take a list of meshes, each a file path or a `meshmae_preprocess.Mesh`, and raise a ValueError that
    names the first bad one. Each `stream_` method is lazy, and yields an `InferenceResult` for every mesh instead.

    Attributes:
        params: The weights, as a tree of NumPy arrays.
        spec: The description that the checkpoint stores, with `model` and `classes`.
        task: The task, whose `inputs` method feeds the encoder.
    """

    def __init__(self, checkpoint: epath.Path, params: Params, task: Task, pool: WorkerPool | None = None) -> None:
        """With a `pool`, meshes are read in its processes, so that a crash or a timeout fails only one mesh."""
        self.checkpoint, self.task, self.spec, self._pool = checkpoint, task, task.spec, pool
        self.params, self.embedding_width = params, task.embedding_width
        self.prediction_error = ""  # if not empty, why this model must not predict
        self._runners: dict[str, BatchRunner] = {}
        expected_shapes = task.get_param_shapes()
        if task.output is None:  # an imported encoder has no decoder
            expected_shapes = {
                name: expected_shapes[name] for name in ("encoder", *self.params) if name in expected_shapes
            }
        check_shapes(self.params, expected_shapes, f"the weights in {checkpoint} do not match its spec")

    @functools.cached_property
    def fingerprint(self) -> str:
        return compute_params_fingerprint(self.params)

    def truncate_encoder(self, layer: int) -> "Predictor":
        """Returns a model whose encoder ends after block `layer`, counted from 1, and its final normalization."""
        if not isinstance(self.spec.model, Architecture):
            raise InputError(f"a run of {self.spec.task} has no Transformer blocks to choose a layer from")
        if not 1 <= layer <= (depth := self.spec.model.depth):
            raise InputError(f"layer must be from 1 to {depth}, the blocks of this encoder, not {layer}")
        if layer == depth and SEARCH_ITEM not in self.spec.arrays:
            return self
        model, encoder = copy.copy(self), self.params["encoder"]
        arrays = {item: values for item, values in self.spec.arrays.items() if item != SEARCH_ITEM}
        model.spec = dataclasses.replace(
            self.spec, model=dataclasses.replace(self.spec.model, depth=layer), arrays=arrays
        )
        model.task, model._runners = dataclasses.replace(self.task, spec=model.spec), {}
        blocks = {name: encoder["transformer"][name] for name in ("norm", *(f"block_{i}" for i in range(layer)))}
        model.params = {"encoder": encoder | {"transformer": blocks}}
        model.fingerprint = compute_params_fingerprint(model.params)
        model.prediction_error = f"this encoder ends after layer {layer} of {depth}, so it only embeds"
        return model

    def embed(self, meshes: Sequence[MeshLike]) -> Float[np.ndarray, "meshes width"]:
        """Returns a float32 vector for each mesh: the mean embedding of its variants, or a shape model's code."""
        embeddings = [result.value for result in iterate_or_raise(self.stream_embeddings, meshes)]
        return np.array(embeddings, np.float32).reshape(-1, self.embedding_width)

    def predict(self, meshes: Sequence[MeshLike], inputs: ColumnValues | None = None) -> list[Any]:
        """Returns a prediction for each mesh. `inputs` has each mesh's value of each column in `data.inputs`.

        That is a class name from a classifier; a number, or an array of several, from a regression; an array with a
        label for each face from a segmenter; a reconstructed `Mesh` from a shape model; and an array with a template
        vertex for each vertex from a correspondence model.
        """
        return [self._convert_prediction(result) for result in self._iterate_predictions(meshes, inputs)]

    def predict_intervals(self, meshes: Sequence[MeshLike], inputs: ColumnValues | None = None) -> list[np.ndarray]:
        """Returns the lower and the upper bound of a regression's 90% interval for each mesh, along the first axis."""
        if not self.spec.target_names:
            raise InputError(f"a run of {self.spec.task} has no intervals")
        return [self._squeeze_targets(result.value.interval) for result in self._iterate_predictions(meshes, inputs)]

    def flag_out_of_distribution(self, meshes: Sequence[MeshLike], inputs: ColumnValues | None = None) -> list[bool]:
        """Returns whether each mesh is unlike the training meshes, so that its prediction should not be trusted."""
        if "distribution" not in self.spec.arrays:
            raise InputError(f"this run of {self.spec.task} stores no distribution of its training meshes")
        return [result.value.is_out_of_distribution for result in self._iterate_predictions(meshes, inputs, True)]

    def probabilities(
        self, meshes: Sequence[MeshLike], inputs: ColumnValues | None = None
    ) -> list[Float[np.ndarray, "..."]]:
        """Returns an array (classes,) or (faces, classes) for each mesh, in the order of `spec.classes`."""
        self._check_can_predict()
        if not self.spec.classes:
            raise InputError(f"a run of {self.spec.task} has no classes, and so no probabilities")
        stream = functools.partial(self._stream_outputs, self.task.compute_probabilities, inputs=inputs)
        return [file.insert_omitted(values) if file else values for file, values, _ in iterate_or_raise(stream, meshes)]

    def stream_embeddings(self, meshes: Iterable[MeshLike]) -> Iterator[InferenceResult]:
        return self._stream(self.task.compute_embeddings, lambda _, outputs: np.mean(outputs, axis=0), meshes)

    def stream_predictions(
        self, meshes: Iterable[MeshLike], inputs: ColumnValues | None = None, with_flags: bool = True
    ) -> Iterator[InferenceResult]:
        """Each value is an `Attribute`. Its `is_out_of_distribution` takes a further pass over two variants."""
        self._check_can_predict()

        def predict(variants: Sequence[Example], outputs: list[Any]) -> Attribute:
            return self.task.predict(variants, outputs)._replace(is_out_of_distribution=variants[0].get(FLAG_FIELD))

        return self._stream_outputs(predict, meshes, inputs, with_flags)

    def _iterate_predictions(
        self, meshes: Sequence[MeshLike], inputs: ColumnValues | None, with_flags: bool = False
    ) -> Iterator[InferenceResult]:
        return iterate_or_raise(
            functools.partial(self.stream_predictions, inputs=inputs, with_flags=with_flags), meshes
        )

    def _check_can_predict(self) -> None:
        if self.task.output is None:
            raise InputError("this run only pretrained an encoder; it can embed, and a `probe` of it can predict")
        if self.prediction_error:
            raise InputError(self.prediction_error)

    def _convert_prediction(self, result: InferenceResult) -> Any:
        prediction: Attribute = result.value
        if prediction.level == Level.FACE and result.file:
            return result.file.insert_omitted(prediction.values)
        if prediction.kind == Kind.POSITION:
            return Mesh(prediction.values, self.spec.template.faces)
        values = self._squeeze_targets(prediction.values)
        return values.item() if values.ndim == 0 else values

    def _squeeze_targets(self, values: np.ndarray) -> np.ndarray:
        return values[..., 0] if len(self.spec.target_names) == 1 else values

    def _stream_outputs(
        self, combine: Combine, meshes: Iterable[MeshLike], inputs: ColumnValues | None = None, with_flags: bool = False
    ) -> Iterator[InferenceResult]:
        return self._stream(self.task.compute_outputs, combine, meshes)

    def _stream(
        self, function: BatchFunction, combine: Combine, meshes: Iterable[MeshLike], per_face: bool = False
    ) -> Iterator[InferenceResult]:
        return self._run(function, combine, self._prepare_meshes(self._get_preparation(per_face), meshes), per_face)

    def _run(
        self, function: BatchFunction, combine: Combine, prepared_meshes: PreparedMeshes, per_patch: bool
    ) -> Iterator[InferenceResult]:
        """Runs `function` on each mesh's variants, and reduces its outputs with `combine`."""
        for result, variants, outputs in self._get_runner(function, per_patch)(prepared_meshes):
            yield result if result.failure else result._replace(value=combine(variants, outputs))

    def _get_runner(self, function: BatchFunction, per_patch: bool) -> BatchRunner:
        if function.__name__ not in self._runners:
            cached_function = trace_once(function, self.task.make_program_key(function.__name__))
            self._runners[function.__name__] = make_batch_runner(cached_function, self.params, self.spec, per_patch)
        return self._runners[function.__name__]

    @abc.abstractmethod
    def _get_preparation(self, per_face: bool) -> Callable[[MeshLike], PreparedMesh]:
        """Returns a function that a worker process can import."""

    def _validate_prepared(self, prepared: PreparedMesh) -> None:  # noqa: B027
        """Raises an InputError for a mesh that this model cannot take."""

    def _prepare_meshes(
        self, prepare: Callable[[MeshLike], PreparedMesh], meshes: Iterable[MeshLike]
    ) -> PreparedMeshes:
        """Yields each mesh's variants in the training pose, and none for a mesh that fails."""

        def prepare_in_thread(mesh: MeshLike) -> PreparedMesh | Exception:
            try:
                return prepare(mesh)
            except Exception as error:  # one bad mesh never stops a batch
                return error

        outcomes = (
            self._pool.map(prepare, meshes)
            if self._pool
            else prefetch(prepare_in_thread, meshes, count_available_cores())
        )
        for outcome in outcomes:
            if isinstance(outcome, WorkerFailure | Exception):
                cause = outcome.cause if isinstance(outcome, WorkerFailure) else format_error(outcome)
                yield InferenceResult(None, failure=cause), []
                continue
            try:
                self._validate_prepared(outcome)
            except InputError as error:
                yield InferenceResult(None, failure=format_error(error)), []
            else:
                yield InferenceResult(outcome.file), self.task.canonicalize(outcome.variants)


def iterate_or_raise(
    stream: Callable[[Iterable[MeshLike]], Iterator[InferenceResult]], meshes: Sequence[MeshLike]
) -> Iterator[InferenceResult]:
    """Yields the result for each mesh, or raises an InputError that names the first one that fails."""
    if isinstance(meshes, str | os.PathLike | Mesh):
        raise InputError(f"meshes must be a list, also for a single mesh, not a {type(meshes).__name__}")
    meshes = list(meshes)
    for index, (mesh, result) in enumerate(zip(meshes, stream(meshes), strict=True)):
        if result.failure:
            name = os.fspath(mesh) if isinstance(mesh, str | os.PathLike) else f"mesh {index}"
            raise InputError(f"{name}: {result.failure}")
        yield result
