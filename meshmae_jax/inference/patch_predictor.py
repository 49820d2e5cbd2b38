"""A trained MeshMAE, applied to raw meshes."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Float

from meshmae_jax.data.inputs import make_example_keys, make_inputs
from meshmae_jax.data.mesh_inputs import encode_columns
from meshmae_jax.data.packing import Layout, pack
from meshmae_jax.evaluation.out_of_distribution import VARIANT_COUNT, is_out_of_distribution
from meshmae_jax.inference.predictor import (
    FLAG_FIELD,
    ColumnValues,
    Combine,
    InferenceResult,
    Predictor,
    PreparedMeshes,
    iterate_or_raise,
)
from meshmae_jax.inference.preparation import MeshLike, PreparedMesh, prepare_patches
from meshmae_jax.tasks.face_values import FaceValues
from meshmae_jax.tasks.patch_task import PatchTask
from meshmae_jax.tasks.pretrain import Pretrain
from meshmae_jax.types import PADDING, Batch, Frames, Params
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.errors import InputError, format_error
from meshmae_preprocess.geometry.mesh import Level, Mesh, Points
from meshmae_preprocess.patches import MAX_STORED_PATCHES, PATCH_FACES, VERTICES_PER_PATCH


class Reconstruction(NamedTuple):
    """In the input file's coordinates."""

    visible: Mesh
    predicted_points: Points  # 45 for each masked patch, in no order


class PatchPredictor(Predictor):
    """Each mesh is remeshed as the training set was, and its variants vote."""

    task: PatchTask

    def embed_faces(self, meshes: Sequence[MeshLike]) -> list[Float[np.ndarray, "_faces width"]]:
        """Returns an array (faces, width) for each mesh: the token of each face's patch, averaged over the variants."""
        results = iterate_or_raise(self.stream_face_embeddings, meshes)
        return [file.insert_omitted(values.to_array()) for file, values, _ in results if file]

    def stream_face_embeddings(self, meshes: Iterable[MeshLike]) -> Iterator[InferenceResult]:
        """Each value is a `FaceValues`."""
        return self._stream(self.task.compute_tokens, FaceValues, meshes, per_face=True)

    def stream_reconstructions(
        self, meshes: Iterable[MeshLike], mask_ratios: Sequence[float], seed: int
    ) -> Iterator[InferenceResult]:
        """Each value has a `Reconstruction` of the first variant for each of `mask_ratios`."""
        if "decoder" not in self.params:
            raise InputError(f"this run of {self.spec.task} has no decoder to reconstruct with; use a pretraining run")
        tasks = [Pretrain(dataclasses.replace(self.spec, mask_ratio=ratio)) for ratio in mask_ratios]
        settings = dataclasses.replace(self.spec.preprocessing, variants=1)
        prepare = functools.partial(prepare_patches, settings=settings, keep_file=True)
        return (
            result._replace(
                value=[_reconstruct(task, self.params, variant, seed) for task in tasks for variant in variants]
            )
            for result, variants in self._prepare_meshes(prepare, meshes)
        )

    def _get_preparation(self, per_face: bool) -> Callable[[MeshLike], PreparedMesh]:
        level = Level.FACE if per_face else Level.MESH
        return functools.partial(prepare_patches, settings=self.spec.preprocessing, keep_file=per_face, level=level)

    def _stream_outputs(
        self, combine: Combine, meshes: Iterable[MeshLike], inputs: ColumnValues | None = None, with_flags: bool = False
    ) -> Iterator[InferenceResult]:
        assert self.task.output is not None
        level, names = self.task.output.level, list(self.spec.input_columns)
        if set(inputs or ()) != set(names):
            expected = f"the columns {', '.join(names)}; pass --table, or `inputs` in Python" if names else "no columns"
            raise InputError(f"this model takes {expected}")
        per_patch, settings = level != Level.MESH, self.spec.preprocessing
        prepare = functools.partial(
            prepare_patches, settings=settings, keep_file=per_patch, level=level, measures=self.spec.uses_size
        )
        prepared_meshes = self._prepare_meshes(prepare, meshes)
        if inputs:
            prepared_meshes = self._add_columns(prepared_meshes, inputs)
        if with_flags and "distribution" in self.spec.arrays:
            prepared_meshes = self._add_flags(prepared_meshes, per_patch)
        return self._run(self.task.compute_outputs, combine, prepared_meshes, per_patch)

    def _add_columns(self, prepared_meshes: PreparedMeshes, inputs: ColumnValues) -> PreparedMeshes:
        rows = itertools.zip_longest(prepared_meshes, *inputs.values(), fillvalue=Ellipsis)
        for prepared, *cells in rows:
            if any(item is Ellipsis for item in (prepared, *cells)):
                raise InputError("each column of `inputs` must have one value for each mesh")
            (result, variants), columns = cast(Any, prepared), dict(zip(inputs, cells, strict=True))
            try:
                encode_columns(columns, self.spec)
            except ValueError as error:
                yield InferenceResult(None, failure=format_error(error)), []
            else:
                yield result, [variant | {"columns": columns} for variant in variants]

    def _add_flags(self, prepared_meshes: PreparedMeshes, holds_files: bool) -> PreparedMeshes:
        runner = self._get_runner(self.task.compute_mean_embeddings, per_patch=False)
        if holds_files:
            runner.max_pending_meshes = 0  # a file may take a gigabyte
        for (result, variants), _, embeddings in runner((mesh, mesh[1][:VARIANT_COUNT]) for mesh in prepared_meshes):
            if variants:
                flag = is_out_of_distribution(self.spec.arrays["distribution"], np.array(embeddings))
                variants = [variants[0] | {FLAG_FIELD: flag}, *variants[1:]]
            yield result, variants


def _reconstruct(task: Pretrain, params: Params, example: Example, seed: int) -> Reconstruction:
    layout = Layout(
        rows=1, length=MAX_STORED_PATCHES * math.ceil(len(example["vertices"]) / MAX_STORED_PATCHES), slots=1
    )
    batch = pack([[example | {"id": 0, "as_stored": False}]], layout, task.spec)
    outputs = _predict_masked_vertices(task, params, batch, np.uint32(seed))
    points, patch_indices, is_masked, (centre, axes, radius) = jax.tree.map(lambda rows: np.asarray(rows[0]), outputs)

    def convert_to_file_frame(unit_box_points: np.ndarray) -> np.ndarray:
        return (unit_box_points * example["scale"] + example["origin"]) @ example.get("rotation", np.eye(3)).T

    predicted_points = (points[is_masked].reshape(-1, 3) * radius) @ axes[0].T + centre
    is_visible = ~np.isin(np.arange(len(example["vertices"])), patch_indices[is_masked])
    _, first_uses, vertex_ids = np.unique(example["vertex_ids"][is_visible], return_index=True, return_inverse=True)
    vertices = example["vertices"][is_visible].reshape(-1, 3)[first_uses]
    faces = vertex_ids.reshape(-1, VERTICES_PER_PATCH)[:, PATCH_FACES].reshape(-1, 3).astype(np.int32)
    return Reconstruction(Mesh(convert_to_file_frame(vertices), faces), convert_to_file_frame(predicted_points))


@functools.partial(jax.jit, static_argnums=0)
def _predict_masked_vertices(
    task: Pretrain, params: Params, batch: Batch, seed: Array
) -> tuple[Array, Array, Array, Frames]:
    """Returns, for each predicted column, its vertices, its patch and whether that is masked; and the model's frame."""
    inputs, frames = make_inputs(batch, task.spec.model.frame)
    predictions, masked_inputs = task.reconstruct(params, inputs, make_example_keys(jax.random.key(seed), batch))
    vertices = predictions.offsets + masked_inputs.centres[:, :, None]
    return vertices, masked_inputs.patch_index, masked_inputs.segments != PADDING, frames
