"""The base class of the tasks on meshes that share a template's topology."""

import abc
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from meshmae_jax.architecture import SpiralArchitecture
from meshmae_jax.data.alignment import Alignment, fit_alignment
from meshmae_jax.data.sampler import RegisteredBatchSampler
from meshmae_jax.data.source import DataSource
from meshmae_jax.data.statistics import subsample_evenly
from meshmae_jax.models.flops import TRAINING_PASSES
from meshmae_jax.spec import Spec
from meshmae_jax.tasks.base import SpecRequest, Task, check_overrides_match
from meshmae_jax.types import Params, Positions
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Indices, Vertices
from meshmae_preprocess.geometry.procrustes import Transform
from meshmae_preprocess.settings import RegisteredSettings
from meshmae_preprocess.template import read_template

# The vertices in one microbatch on one device, which take about 1 GB and 8 GB at `base`.
VERTICES_PER_CPU, VERTICES_PER_ACCELERATOR = 2**18, 2**21
MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE, MAX_SAMPLE_VERTICES = 32, 512, 2**22


class RegisteredTask(Task):
    """Its methods take and return aligned positions, in the training set's units."""

    architecture_type = SpiralArchitecture
    preprocess_command = "template"
    settings_type = RegisteredSettings
    record_fields = ("positions",)
    module_type: ClassVar[type[nn.Module]]
    encoder_type: ClassVar[type[nn.Module]]

    @classmethod
    @abc.abstractmethod
    def compute_normalization(cls, sample: Float[np.ndarray, "meshes vertices 3"]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean and the scale of the network's input, from aligned training meshes."""

    @classmethod
    def infer_model_fields(cls, sample: Float[np.ndarray, "meshes vertices 3"]) -> dict[str, int]:
        """Returns defaults for `model.*` fields that depend on the aligned training meshes."""
        return {}

    @abc.abstractmethod
    def make_module_arguments(self, positions: Positions) -> tuple[Array, ...]: ...

    @abc.abstractmethod
    def count_forward_flops(self) -> float: ...

    @classmethod
    def make_spec(cls, request: SpecRequest) -> Spec:
        source, pretrained = request.source, request.pretrained_spec
        template = read_template(source.directories[0])
        for directory, metadata in zip(source.directories, source.metadata, strict=True):
            if metadata.settings != RegisteredSettings(template.digest):
                raise InputError(f"the meshes in {directory} do not have the topology of {source.directories[0]}")
        if pretrained is not None:
            if pretrained.task != cls.name or pretrained.template.digest != template.digest:
                raise InputError(f"init.checkpoint must be a run of {cls.name} on this dataset's template")
            check_overrides_match(pretrained.model, request.model_overrides)
            return pretrained

        sample_size = np.clip(MAX_SAMPLE_VERTICES // len(template.vertices), MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE)
        records = source.shapes.starts[subsample_evenly(request.train_shapes, int(sample_size))]
        sample = source.read_positions(records).astype(float)
        arrays = {}
        if request.reorient:
            alignment = fit_alignment(sample)
            sample = np.stack([alignment.estimate_transform(mesh).apply(mesh) for mesh in sample])
            arrays["alignment"] = alignment._asdict()
        mean, scale = cls.compute_normalization(sample)
        arrays["template"] = {"mean": mean, "scale": scale, **template.to_arrays()}
        model_fields: dict[str, Any] = {**cls.infer_model_fields(sample), **request.model_overrides}
        return Spec(cls.name, SpiralArchitecture(**model_fields), arrays=arrays)

    @classmethod
    def get_config_defaults(cls, spec: Spec, base_rate: float, batch_size: int) -> dict[str, Any]:
        vertices_per_device = VERTICES_PER_CPU if jax.default_backend() == "cpu" else VERTICES_PER_ACCELERATOR
        microbatch_count = batch_size * len(spec.template.vertices) / (vertices_per_device * jax.device_count())
        power_of_two = 2 ** math.ceil(math.log2(max(microbatch_count, 1)))
        return {
            "optimizer.learning_rate": base_rate,
            "sharding.accumulate": min(power_of_two, math.ceil(batch_size / jax.device_count())),
        }

    def make_sampler(
        self, source: DataSource, shapes: Indices, batch_size: int, seed: int, row_multiple: int
    ) -> RegisteredBatchSampler:
        return RegisteredBatchSampler(source, shapes, batch_size, seed, row_multiple, self.align_training_mesh)

    def align_training_mesh(self, positions: Vertices) -> Vertices:
        """A model without an `alignment` trains on the meshes as they are stored."""
        return self.estimate_transform(positions).apply(positions) if "alignment" in self.spec.arrays else positions

    def prepare_training_mesh(self, variants: Sequence[Example]) -> Sequence[Example]:
        return [example | {"positions": self.align_training_mesh(example["positions"])} for example in variants]

    def estimate_transform(self, positions: Vertices) -> Transform:
        """Returns the transform from a file's coordinates to the training set's."""
        if "alignment" not in self.spec.arrays:
            return Transform.make_identity()
        return Alignment(**self.spec.arrays["alignment"]).estimate_transform(positions)

    def canonicalize(self, variants: Sequence[Example]) -> Sequence[Example]:
        """The aligned mesh records its `transform`."""
        [example] = variants
        transform = self.estimate_transform(example["positions"])
        return [example | {"positions": transform.apply(example["positions"]), "transform": transform}]

    def normalize_positions(self, positions: Positions) -> Positions:
        return (positions - self.spec.position_mean) / self.spec.position_scale

    def init_params(self, key: Key[Array, ""]) -> Params:
        arguments = self.make_module_arguments(jnp.zeros((1, len(self.spec.template.vertices), 3)))
        return self.module_type(self.spec).init(key, *arguments)["params"]

    def encode_positions(self, params: Params, positions: Positions) -> Any:
        encoder = self.encoder_type(self.spec, self.compute.dtype)
        return encoder.apply({"params": params["encoder"]}, self.normalize_positions(positions))

    def compute_pooled_lengths(self, params: Params, positions: Positions) -> dict[str, Float[Array, "batch _"]]:
        """Returns how many vertices each vertex sums, for each adaptive layer by its path."""
        arguments = self.make_module_arguments(positions)
        _, state = self.module_type(self.spec).apply({"params": params}, *arguments, mutable="intermediates")
        leaves = jax.tree.leaves_with_path(state.get("intermediates", {}))
        return {f"{path[0].key}/{path[1].key}": 1 + lengths for path, lengths in leaves}

    def count_training_flops(self, size: float) -> float:
        return TRAINING_PASSES * self.count_forward_flops()

    def describe_model(self) -> dict[str, Any]:
        return {"flops": self.count_forward_flops()}
