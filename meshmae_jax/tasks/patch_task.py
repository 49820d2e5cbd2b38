"""The base class of the tasks on patches, which share the MeshMAE encoder."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, cast

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Float, Key

from meshmae_jax.architecture import Architecture
from meshmae_jax.data.inputs import make_inputs
from meshmae_jax.data.mesh_inputs import add_mesh_input_statistics, describe_column
from meshmae_jax.data.packing import GEOMETRY_FIELDS, Layout, find_class_indices, pack
from meshmae_jax.data.pose import MAX_POSE_EXAMPLES, estimate_rotations, fit_pose_model, rotate_example
from meshmae_jax.data.pose_frame import choose_frame
from meshmae_jax.data.sampler import PackedBatchSampler
from meshmae_jax.data.source import SHAPE_FIELDS, DataSource
from meshmae_jax.data.statistics import compute_feature_statistics, compute_input_statistics, read_sample
from meshmae_jax.data.table_columns import parse_names
from meshmae_jax.models.embeddings import transform_features
from meshmae_jax.models.flops import TRAINING_PASSES, count_encoder_flops
from meshmae_jax.models.meshmae import Encoder, pool_tokens
from meshmae_jax.models.transformer import ComputeConfig
from meshmae_jax.ops.segments import segment_mean
from meshmae_jax.spec import Spec
from meshmae_jax.tasks.base import SpecRequest, Task, check_overrides_match
from meshmae_jax.types import Batch, Inputs, Params, Tokens
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Indices, Kind
from meshmae_preprocess.settings import MAX_VARIANTS, Settings

REFERENCE_WIDTH = 192  # `optimizer.base_rate` is the learning rate at this width
STATISTICS_SAMPLE_SIZE = 128  # shapes
MIN_LABELLED_SAMPLE_SIZE = 8
MESH_INPUT_SAMPLE_SIZE = 512
MESH_INPUT_FIELDS = ("uses_size", "input_columns", "mesh_input_mean", "mesh_input_std")
HEAD_FIELDS = ("face_slopes", "face_layers")
POOLED_VARIANTS = 4  # more do not make a pooled embedding classify better, even in an unknown orientation
MAX_FULL_ATTENTION_PATCHES, DEFAULT_WINDOW = 512, 96


class PatchTask(Task):
    architecture_type = Architecture
    preprocess_command = "patches"
    settings_type = Settings
    record_fields = GEOMETRY_FIELDS
    label_fields: ClassVar[tuple[str, ...]] = ()  # the per-face record fields that training reads
    keeps_pose: ClassVar[bool] = False  # whether the target may depend on directions
    uses_size: ClassVar[bool] = False  # whether the model receives the absolute size without `data.inputs`
    max_variants: ClassVar[int] = MAX_VARIANTS  # that a new mesh gets, if the dataset has as many

    @abc.abstractmethod
    def make_module(self) -> nn.Module:
        """Returns the Flax module, whose submodule `encoder` is an `Encoder`."""

    def make_module_arguments(self, inputs: Inputs, keys: Key[Array, "rows segments"]) -> tuple[Any, ...]:
        return (inputs,)

    @classmethod
    def get_classes(cls, source: DataSource) -> tuple[str, ...] | tuple[int, ...]:
        targets = cls.read_targets(source)
        return targets.names if targets and targets.kind == Kind.CATEGORY else ()

    @classmethod
    def list_overridable_fields(cls, request: SpecRequest) -> set[str]:
        """Returns the `model.*` fields that may differ from the pretrained model's, as no loaded weight needs them."""
        return {
            "pooling",
            "frame",
            "window",
            "face_layers",
            "decoder_width",
            "decoder_depth",
            "decoder_heads",
            "decoder_attention",
        }

    @classmethod
    def make_spec(cls, request: SpecRequest) -> Spec:
        source, overrides, pretrained = request.source, request.model_overrides, request.pretrained_spec
        if cls.output and len(source.metadata) > 1:
            raise InputError(f"data.dir lists {len(source.metadata)} datasets, and {cls.name} takes one")
        settings = source.metadata[0].settings
        assert isinstance(settings, Settings)
        variant_count = min(settings.variants, cls.max_variants)
        settings = dataclasses.replace(settings, variants=variant_count, attributes=_choose_inputs(request))
        classes = cls.get_classes(source)
        if len(classes) == 1:
            raise InputError(f"{cls.name} needs two or more classes, and the dataset has only {classes[0]!r}")
        frame = overrides.get("frame") or _choose_frame(request, cls.keeps_pose)
        spec = Spec(cls.name, Architecture(), settings, classes, mask_ratio=request.mask_ratio or Spec.mask_ratio)
        if pretrained is None:
            sample = read_sample(source, request.train_shapes, STATISTICS_SAMPLE_SIZE)
            spec = _add_feature_statistics(spec, Architecture(**{**overrides, "frame": frame}), sample)
        else:
            overridable = cls.list_overridable_fields(request)
            check_overrides_match(pretrained.model, {name: overrides[name] for name in overrides.keys() - overridable})
            # A head for other classes is reinitialized, and so takes the current form.
            head = {name: getattr(spec.model, name) for name in HEAD_FIELDS if classes != pretrained.classes}
            model = dataclasses.replace(pretrained.model, **{**head, **overrides, "frame": frame})
            statistics = {"feature_mean": pretrained.feature_mean, "feature_std": pretrained.feature_std}
            spec = dataclasses.replace(spec, model=model, **statistics)  # type: ignore[arg-type]
        spec = _add_input_statistics(spec, request)
        if cls.output:
            spec = _add_mesh_inputs(spec, request, cls.uses_size or request.uses_size)
        elif request.uses_size or source.input_columns:
            raise InputError(f"{cls.name} takes only stored attributes in data.inputs")
        if "window" not in overrides and not request.evaluates_only and request.trains_encoder:
            is_large = np.quantile(source.shapes.sizes[request.train_shapes], 0.9) > MAX_FULL_ATTENTION_PATCHES
            spec = dataclasses.replace(
                spec, model=dataclasses.replace(spec.model, window=DEFAULT_WINDOW * int(is_large))
            )
        reorients = frame == "centred" and request.reorient
        if pretrained is not None and request.evaluates_only:
            arrays = {item: values for item, values in pretrained.arrays.items() if item != "pose" or reorients}
            return dataclasses.replace(spec, arrays=arrays, temperature=pretrained.temperature)
        if not reorients:
            return spec
        return dataclasses.replace(spec, arrays={"pose": {}})  # `complete_spec` fills it

    def complete_spec(self, source: DataSource, train_shapes: Indices) -> Spec:
        if "pose" not in self.spec.arrays or self.spec.arrays["pose"]:
            return self.spec
        pose_model = fit_pose_model(read_sample(source, train_shapes, MAX_POSE_EXAMPLES))
        return dataclasses.replace(self.spec, arrays=self.spec.arrays | {"pose": pose_model})

    @classmethod
    def describe_spec(cls, spec: Spec) -> list[str]:
        suffix = "; new meshes are rotated into the training meshes' orientation" if "pose" in spec.arrays else ""
        window = [f"model.window={spec.model.window}"] if spec.model.window else []
        lines, names = [f"model.frame={spec.model.frame}{suffix}", *window], spec.part_names or spec.classes
        if weights := [
            f"{name} x{weight:.1f}" for name, weight in zip(names, spec.class_weights, strict=False) if weight > 1
        ]:
            lines.append(f"the loss weights rare labels: {', '.join(weights)}")
        return lines

    @classmethod
    def infer_config_defaults(cls, spec: Spec, request: SpecRequest) -> dict[str, Any]:
        """In another frame than it was trained in, an encoder must relearn its first layers too."""
        has_new_frame = request.pretrained_spec and request.pretrained_spec.model.frame != spec.model.frame
        return {"optimizer.first_layer_share": 1.0} if has_new_frame else {}

    @classmethod
    def get_config_defaults(cls, spec: Spec, base_rate: float, batch_size: int) -> dict[str, Any]:
        return {
            "optimizer.learning_rate": base_rate * min(1.0, REFERENCE_WIDTH / spec.model.width),
            "augment.rotation": get_default_rotation(spec),
        }

    def make_sampler(
        self, source: DataSource, shapes: Indices, batch_size: int, seed: int, row_multiple: int
    ) -> PackedBatchSampler:
        targets, fields = self.read_targets(source), (*self.record_fields, *self.label_fields)
        return PackedBatchSampler(source, shapes, self.spec, batch_size, seed, row_multiple, fields, targets)

    def init_params(self, key: Key[Array, ""]) -> Params:
        inputs = self.inputs(jax.tree.map(jax.numpy.asarray, pack([], Layout(1, 8, 1), self.spec)))
        module = dataclasses.replace(self, compute=ComputeConfig()).make_module()
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # one row cannot be sharded
            return module.init(key, *self.make_module_arguments(inputs, key[None, None]))["params"]

    def apply_module(self, params: Params, *arguments: object) -> Any:
        return self.make_module().apply({"params": params}, *arguments)

    def count_training_flops(self, size: float) -> float:
        return TRAINING_PASSES * count_encoder_flops(self.spec.model, size)

    @property
    def embedding_width(self) -> int:
        return self.spec.model.width

    def canonicalize(self, variants: Sequence[Example]) -> Sequence[Example]:
        """Each rotated variant records its matrix as `rotation`."""
        if "pose" not in self.spec.arrays:
            return variants
        rotations = estimate_rotations(self.spec.arrays["pose"], variants)
        return [
            rotate_example(variant, rotation) | {"rotation": rotation}
            for variant, rotation in zip(variants, rotations, strict=True)
        ]

    def inputs(self, batch: Batch, keys: Key[Array, "rows segments"] | None = None) -> Inputs:
        """Computes the encoder's inputs from packed geometry.

        Args:
            batch: Meshes from `data.packing.pack`.
            keys: A random key for each mesh, (rows, segments), to apply the task's augmentation; None applies none.

        Returns:
            The features, centres and vertex offsets of each patch, in the model's frame.
        """
        return make_inputs(batch, self.spec.model.frame, self.augmentation, keys)[0]

    def compute_tokens(self, params: Params, batch: Batch) -> Tokens:
        encoder = Encoder(self.spec, self.compute)
        return cast(Tokens, encoder.apply({"params": params["encoder"]}, self.inputs(batch)))

    def compute_embeddings(self, params: Params, batch: Batch) -> Float[Array, "rows segments width"]:
        return pool_tokens(self.compute_tokens(params, batch), batch.segments, batch.example_ids.shape[1], self.spec)

    def compute_mean_embeddings(self, params: Params, batch: Batch) -> Float[Array, "rows segments features"]:
        """Returns each mesh's mean token after the first block, and its inputs.

        Fine-tuning makes the later blocks map any mesh onto one of the classes, which hides an unfamiliar one.
        """
        spec = dataclasses.replace(self.spec, model=dataclasses.replace(self.spec.model, depth=1))
        tokens = dataclasses.replace(self, spec=spec).compute_tokens(params, batch).astype(jax.numpy.float32)
        means = segment_mean(tokens, batch.segments, batch.example_ids.shape[1])
        return means if batch.mesh_inputs is None else jax.numpy.concatenate([means, batch.mesh_inputs], axis=-1)


def get_default_rotation(spec: Spec) -> str:
    """The signs of principal axes are ambiguous, so a model in that frame trains on all of them."""
    return "flip" if spec.model.frame == "principal" else "none"


def _choose_frame(request: SpecRequest, keeps_pose: bool) -> str:
    """The training meshes choose the frame. A pretrained encoder keeps its own where that suits them too."""
    frame = choose_frame(read_labelled_sample(request.source, request.train_shapes), keeps_pose)
    if request.pretrained_spec is None:
        return frame
    pretrained_frame = request.pretrained_spec.model.frame
    if request.evaluates_only or (pretrained_frame == "reference" and frame == "centred"):
        return pretrained_frame
    # A frozen encoder cannot adapt to a new frame, so only an upright one that meets rotated meshes changes it.
    return frame if request.trains_encoder or pretrained_frame == "centred" else pretrained_frame


def read_labelled_sample(source: DataSource, shapes: Indices) -> list[Example]:
    """Reads `face_labels` as class indices. Any task needs them: an encoder must tell left from right if they do."""
    labelled_shapes = shapes[source.shapes.has_face_labels[shapes]]
    if len(labelled_shapes) >= MIN_LABELLED_SAMPLE_SIZE:
        shapes = labelled_shapes
    classes = np.unique([value for metadata in source.metadata for value in metadata.face_classes])
    sample = read_sample(source, shapes, STATISTICS_SAMPLE_SIZE, ["face_labels"])
    for example in sample:
        example["face_labels"] = find_class_indices(example["face_labels"], classes.tolist())
    return sample


def _choose_inputs(request: SpecRequest) -> str:
    """Returns `data.inputs`, which by default are those of the pretrained model."""
    inputs = request.inputs
    if inputs is None:
        inputs = request.pretrained_spec.preprocessing.attributes if request.pretrained_spec else ""
    names = parse_names(inputs)
    for directory, metadata in zip(request.source.directories, request.source.metadata, strict=True):
        assert isinstance(metadata.settings, Settings)
        if missing_names := [name for name in names if name not in metadata.settings.attribute_names]:
            raise InputError(
                f"data.inputs has {missing_names[0]!r}, and {directory} stores "
                f"{metadata.settings.attributes or 'no attributes'}; pass --attributes when you preprocess"
            )
    return ",".join(names)


def _add_input_statistics(spec: Spec, request: SpecRequest) -> Spec:
    pretrained, names = request.pretrained_spec, spec.preprocessing.attribute_names
    if pretrained and pretrained.preprocessing.attribute_names == names:
        return dataclasses.replace(spec, input_mean=pretrained.input_mean, input_std=pretrained.input_std)
    if not names:
        return spec
    if not request.trains_encoder or request.evaluates_only:
        raise InputError(f"the encoder is frozen, and was not trained with data.inputs={spec.preprocessing.attributes}")
    sample = read_sample(request.source, request.train_shapes, STATISTICS_SAMPLE_SIZE, ["face_attributes"])
    mean, std = compute_input_statistics(sample, names)
    return dataclasses.replace(spec, input_mean=mean, input_std=std)


def _add_mesh_inputs(spec: Spec, request: SpecRequest, uses_size: bool) -> Spec:
    source, pretrained = request.source, request.pretrained_spec
    if pretrained and request.evaluates_only:
        if list(pretrained.input_columns) != list(source.input_columns):
            raise InputError(f"init.checkpoint takes the columns data.inputs={','.join(pretrained.input_columns)}")
        return dataclasses.replace(spec, **{name: getattr(pretrained, name) for name in MESH_INPUT_FIELDS})
    columns = {name: describe_column(name, cells) for name, cells in source.input_columns.items()}
    if not columns and not uses_size:
        return spec
    sample = read_sample(source, request.train_shapes, MESH_INPUT_SAMPLE_SIZE, ("scale", *SHAPE_FIELDS))
    return add_mesh_input_statistics(dataclasses.replace(spec, uses_size=uses_size, input_columns=columns), sample)


def _add_feature_statistics(spec: Spec, model: Architecture, sample: Sequence[Example]) -> Spec:
    if model.features == "raw":
        return dataclasses.replace(spec, model=model)
    transform = transform_features if model.features == "conditioned" else None
    mean, std = compute_feature_statistics(sample, normalize_area=model.frame != "reference", transform=transform)
    return dataclasses.replace(spec, model=model, feature_mean=mean, feature_std=std)
