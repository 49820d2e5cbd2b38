"""Masked autoencoding, optionally with the objectives on embeddings in `ops.embedding_losses`."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array, Float, Key

from meshmae_jax.data.augmentation import rotate_180_degrees
from meshmae_jax.data.inputs import make_example_keys
from meshmae_jax.data.pair_sampler import PairSampler
from meshmae_jax.data.sampler import PackedBatchSampler
from meshmae_jax.data.source import DataSource
from meshmae_jax.data.teacher_targets import read_teacher_targets, split_targets
from meshmae_jax.models.embeddings import normalize_features, order_faces
from meshmae_jax.models.flops import TRAINING_PASSES, count_autoencoder_flops
from meshmae_jax.models.meshmae import (
    Decoder,
    Encoder,
    MaskedAutoencoder,
    PatchReconstruction,
    compute_layer_tokens,
    pool_tokens,
)
from meshmae_jax.ops.chamfer import compute_chamfer_distance
from meshmae_jax.ops.embedding_losses import compute_agreement_loss, compute_cosine_distance, find_closest_features
from meshmae_jax.ops.masking import sample_masking, select_masked, select_visible
from meshmae_jax.ops.segments import segment_max, segment_mean, take_columns
from meshmae_jax.spec import SEARCH_ITEM, Spec
from meshmae_jax.tasks.base import Losses, Metrics, ShapeSet, SpecRequest
from meshmae_jax.tasks.patch_task import POOLED_VARIANTS, PatchTask, get_default_rotation
from meshmae_jax.tasks.scores import collect_scores
from meshmae_jax.types import PADDING, Batch, Inputs, Masking, Params, Segments, Tokens
from meshmae_preprocess.features import NUM_FEATURES, compute_patch_centres
from meshmae_preprocess.geometry.mesh import Indices
from meshmae_preprocess.patches import FACES_PER_PATCH, VERTICES_PER_PATCH

MASK_STREAM = 2  # the augmentation uses the random streams 0 and 1
BASELINE_SAMPLE_SIZE = 512  # shapes
DEFAULT_MASK_RATIO, DEFAULT_PREDICTED_FRACTION = 0.8, 0.25


@dataclasses.dataclass(frozen=True)
class Pretrain(PatchTask):
    name = "pretrain"
    max_variants = POOLED_VARIANTS

    feature_weight: float = 1.0
    chamfer_weight: float = 0.5
    scaled_targets: bool = False
    predicted_fraction: float = 1.0  # of the masked patches, in a training step
    agreement_weight: float = 0.0
    temperature: float = 0.2  # of the agreement's softmax
    teacher: str = ""  # a file from `meshmae distill-targets`
    shape_teacher_weight: float = 1.0
    patch_teacher_weight: float = 0.5

    @classmethod
    def list_overridable_fields(cls, request: SpecRequest) -> set[str]:
        fields = super().list_overridable_fields(request)
        loads_decoder = "decoder" in request.pretrained_modules
        return {name for name in fields if not (loads_decoder and name.startswith("decoder_"))}

    @classmethod
    def make_spec(cls, request: SpecRequest) -> Spec:
        spec = super().make_spec(request._replace(mask_ratio=request.mask_ratio or DEFAULT_MASK_RATIO))
        is_flipped = spec.model.frame == "principal" and (request.rotation or get_default_rotation(spec)) == "flip"
        # The blank patches of an imported model have nothing to reconstruct.
        return dataclasses.replace(spec, model=dataclasses.replace(spec.model, pad_to=0), votes_turned=is_flipped)

    @classmethod
    def get_config_defaults(cls, spec: Spec, base_rate: float, batch_size: int) -> dict[str, Any]:
        # A self-attention decoder processes every patch, so it would save little by predicting fewer.
        predicted_fraction = DEFAULT_PREDICTED_FRACTION if spec.model.decoder_attention == "cross" else 1.0
        defaults = {"mask_ratio": spec.mask_ratio, "loss.predicted_fraction": predicted_fraction}
        return super().get_config_defaults(spec, base_rate, batch_size) | defaults

    def make_sampler(
        self, source: DataSource, shapes: Indices, batch_size: int, seed: int, row_multiple: int
    ) -> PackedBatchSampler:
        targets = None
        if self.teacher:
            teacher_targets = read_teacher_targets(epath.Path(self.teacher).expanduser())
            targets = teacher_targets.make_attribute(source.shapes.files, shapes)
        sampler_type = PairSampler if self.agreement_weight else PackedBatchSampler
        return sampler_type(source, shapes, self.spec, batch_size, seed, row_multiple, self.record_fields, targets)

    def make_module(self) -> nn.Module:
        return MaskedAutoencoder(self.spec, self.compute)

    def make_module_arguments(self, inputs: Inputs, keys: Key[Array, "rows segments"]) -> tuple[Inputs, Masking]:
        """Returns the inputs with their visible patches first, and the masking."""
        keys = jax.vmap(jax.vmap(lambda key: jax.random.fold_in(key, MASK_STREAM)))(keys)
        masking = sample_masking(
            keys, inputs.segments, inputs.patch_index, self.spec.mask_ratio, self.predicted_fraction
        )
        return jax.tree.map(lambda values: take_columns(values, masking.order), inputs), masking

    def make_targets(self, inputs: Inputs) -> PatchReconstruction:
        features = normalize_features(inputs.features, self.spec) if self.scaled_targets else inputs.features
        features = order_faces(features, inputs.patch_index, self.spec.model.face_order)
        return PatchReconstruction(features, inputs.offsets)

    def reconstruct(
        self, params: Params, inputs: Inputs, keys: Key[Array, "rows segments"]
    ) -> tuple[PatchReconstruction, Inputs]:
        """Returns the predictions, and the inputs of their columns, in which only masked patches have a segment."""
        ordered_inputs, masking = self.make_module_arguments(inputs, keys)
        return self.apply_module(params, ordered_inputs, masking), select_masked(ordered_inputs, masking)

    def compare_patches(
        self, predictions: PatchReconstruction, targets: PatchReconstruction, segments: Segments, max_segments: int
    ) -> Losses:
        """Equation 2 of the paper."""
        squared_errors = jnp.square(predictions.features - targets.features).mean((-1, -2))
        feature_mse = segment_mean(squared_errors, segments, max_segments)
        chamfer = segment_mean(compute_chamfer_distance(predictions.offsets, targets.offsets), segments, max_segments)
        loss = self.feature_weight * feature_mse + self.chamfer_weight * chamfer
        return {"loss": loss, "feature_mse": feature_mse, "chamfer": chamfer}

    def compute_losses(self, params: Params, batch: Batch, keys: Key[Array, "rows segments"]) -> Losses:
        """One pass of the encoder, over the visible patches, serves every objective."""
        inputs, masking = self.make_module_arguments(self.inputs(batch, keys), keys)
        visible_inputs, masked_inputs = select_visible(inputs, masking), select_masked(inputs, masking)
        tokens: Any = Encoder(self.spec, self.compute).apply({"params": params["encoder"]}, visible_inputs)
        predictions: Any = Decoder(self.spec, self.compute).apply(
            {"params": params["decoder"]}, tokens, inputs, masking
        )
        max_segments = keys.shape[1]
        losses = self.compare_patches(
            predictions, self.make_targets(masked_inputs), masked_inputs.segments, max_segments
        )
        embeddings = pool_tokens(tokens, visible_inputs.segments, max_segments, self.spec)
        if self.agreement_weight:
            losses["agreement"] = compute_agreement_loss(embeddings, batch.example_ids != PADDING, self.temperature)
            losses["loss"] += self.agreement_weight * losses["agreement"]
        if self.teacher:
            losses |= self._compare_with_teacher(embeddings, tokens, visible_inputs.segments, batch, masking)
            losses["loss"] += self.shape_teacher_weight * losses["shape_teacher"]
            losses["loss"] += self.patch_teacher_weight * losses["patch_teacher"]
        return losses

    def _compare_with_teacher(
        self,
        embeddings: Float[Array, "rows segments width"],
        tokens: Tokens,
        segments: Segments,
        batch: Batch,
        masking: Masking,
    ) -> Losses:
        """The first channels of an embedding match the shape's features, and the last of a token its patch's.

        A projection head would absorb what the teacher adds, and the embedding is what a search compares.
        """
        assert batch.targets is not None
        shape_features, points, point_features = split_targets(batch.targets)
        width = self.spec.model.width
        shape_width, patch_width = (
            min(2 * width // 3, shape_features.shape[-1]),
            min(width // 3, point_features.shape[-1]),
        )
        centres = take_columns(compute_patch_centres(batch.vertices), masking.order[:, : tokens.shape[1]])
        patch_features = find_closest_features(centres, segments, points, point_features[..., :patch_width])
        patch_distances = compute_cosine_distance(tokens[..., -patch_width:], patch_features)
        return {
            "shape_teacher": compute_cosine_distance(embeddings[..., :shape_width], shape_features[..., :shape_width]),
            "patch_teacher": segment_mean(patch_distances, segments, embeddings.shape[1]),
        }

    def compute_embeddings(self, params: Params, batch: Batch) -> Float[Array, "rows segments width"]:
        if arrays := self.spec.arrays.get(SEARCH_ITEM):
            features = self.compute_search_features(params, batch)[0] - arrays["mean"]
            return jnp.matmul(features, arrays["whitening"], precision="highest")
        tokens: Any = Encoder(self.spec, self.compute).apply(
            {"params": params["encoder"]}, self._make_voting_inputs(batch)
        )
        return pool_tokens(tokens, batch.segments, batch.example_ids.shape[1], self.spec)

    def compute_search_features(
        self, params: Params, batch: Batch
    ) -> tuple[Float[Array, "rows segments features"], Float[Array, "rows segments width"]]:
        """Returns each mesh's maximal tokens after each of the first `general_depth` blocks, and its pooled output."""
        encoder, max_segments = Encoder(self.spec, self.compute), batch.example_ids.shape[1]
        layers = compute_layer_tokens(encoder, params["encoder"], self._make_voting_inputs(batch))
        tokens = jnp.concatenate(layers[: self.spec.model.general_depth], axis=-1).astype(jnp.float32)
        maxima = segment_max(tokens, batch.segments, max_segments)
        return maxima, pool_tokens(layers[-1], batch.segments, max_segments, self.spec)

    def _make_voting_inputs(self, batch: Batch) -> Inputs:
        """The signs of principal axes are ambiguous, so with `votes_turned` the variants cycle through them."""
        inputs = self.inputs(batch)
        return rotate_180_degrees(inputs, batch.example_ids) if self.spec.votes_turned else inputs

    def count_training_flops(self, size: float) -> float:
        flops = count_autoencoder_flops(self.spec.model, size, self.spec.mask_ratio, self.predicted_fraction)
        return (2 if self.agreement_weight else 1) * TRAINING_PASSES * flops

    def fit_baseline(self, train_shapes: ShapeSet) -> dict[str, Float[np.ndarray, "..."]]:
        """Returns the `features` and `offsets` of the mean training patch."""
        sample = train_shapes.subsample(BASELINE_SAMPLE_SIZE)
        totals = {"features": np.zeros((FACES_PER_PATCH, NUM_FEATURES)), "offsets": np.zeros((VERTICES_PER_PATCH, 3))}
        results = sample.run(lambda _, batch: self.make_targets(self.inputs(batch)), {}, per_patch=True, max_variants=1)
        for _, [targets] in results:
            totals = {name: total + getattr(targets, name).mean(axis=0) for name, total in totals.items()}
        return {name: (sample.sum_over_hosts(total) / len(sample)).astype(np.float32) for name, total in totals.items()}

    def evaluate(self, params: Params, shapes: ShapeSet, baseline: dict[str, Float[np.ndarray, "..."]]) -> Metrics:
        """Uses the first variant of each shape, with fixed masks, and predicts all masked patches."""
        reconstruct = dataclasses.replace(self, predicted_fraction=1.0).reconstruct

        def compute_batch_losses(models: Params, batch: Batch) -> Losses:
            keys = make_example_keys(jax.random.key(0), batch)
            predictions, masked_inputs = reconstruct(models["network"], self.inputs(batch), keys)
            mean_patches = jax.tree.map(
                lambda patch, prediction: jnp.broadcast_to(patch, prediction.shape),
                PatchReconstruction(**models["baseline"]),
                predictions,
            )
            comparison = self.make_targets(masked_inputs), masked_inputs.segments, keys.shape[1]
            baseline_loss = self.compare_patches(mean_patches, *comparison)["loss"]
            return {**self.compare_patches(predictions, *comparison), "baseline_loss": baseline_loss}

        results = shapes.run(compute_batch_losses, {"network": params, "baseline": baseline}, max_variants=1)
        rows = (
            (
                example["index"],
                {name: float(losses[name]) for name in ("loss", "feature_mse", "chamfer", "baseline_loss")},
            )
            for [example], [losses] in results
        )
        return self.make_metrics(collect_scores(shapes, rows))
