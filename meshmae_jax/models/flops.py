"""Counts the FLOPs of the matrix products in one mesh's forward pass, without padding."""

from meshmae_jax.architecture import Architecture
from meshmae_jax.models.embeddings import POSITION_HIDDEN_WIDTH
from meshmae_jax.models.spiral_layers import MAX_GROUPS
from meshmae_jax.models.spiral_networks import CORRESPONDENCE_LAYERS
from meshmae_jax.models.transformer import MLP_RATIO
from meshmae_jax.spec import SpiralSpec
from meshmae_preprocess.features import NUM_FEATURES
from meshmae_preprocess.patches import FACES_PER_PATCH, VERTICES_PER_PATCH

FEATURES_PER_PATCH = FACES_PER_PATCH * NUM_FEATURES
TRAINING_PASSES = 3  # the backward pass costs twice as much as the forward pass


def _count_matmul_flops(rows: float, inputs: float, outputs: float) -> float:
    return 2 * rows * inputs * outputs


def _count_block_flops(width: int, query_count: float, key_count: float, keys_per_query: float) -> float:
    queries_and_output = 2 * _count_matmul_flops(query_count, width, width)
    keys_and_values = 2 * _count_matmul_flops(key_count, width, width)
    attention = 2 * _count_matmul_flops(query_count, width, keys_per_query)  # the logits, and the weighted sum
    mlp = 2 * _count_matmul_flops(query_count, width, MLP_RATIO * width)
    return queries_and_output + keys_and_values + attention + mlp


def count_encoder_flops(model: Architecture, patch_count: float) -> float:
    embeddings = _count_matmul_flops(patch_count, FEATURES_PER_PATCH + POSITION_HIDDEN_WIDTH, model.width)
    keys_per_query = min(patch_count, 2 * model.window + 1) if model.window else patch_count
    return embeddings + model.depth * _count_block_flops(model.width, patch_count, patch_count, keys_per_query)


def count_autoencoder_flops(
    model: Architecture, patch_count: float, mask_ratio: float, predicted_fraction: float
) -> float:
    width, visible_count = model.decoder_width, patch_count * (1 - mask_ratio)
    predicted_count = patch_count * mask_ratio * predicted_fraction
    if model.decoder_attention == "cross":
        token_count = visible_count + predicted_count
        blocks = model.decoder_depth * _count_block_flops(width, predicted_count, visible_count, visible_count)
    else:
        token_count = patch_count
        blocks = (model.decoder_depth - 1) * _count_block_flops(width, patch_count, patch_count, patch_count)
        blocks += _count_block_flops(width, predicted_count, patch_count, patch_count)
    embeddings = _count_matmul_flops(visible_count, model.width, width)
    embeddings += _count_matmul_flops(token_count, POSITION_HIDDEN_WIDTH, width)
    heads = _count_matmul_flops(predicted_count, width, FEATURES_PER_PATCH + 3 * VERTICES_PER_PATCH)
    return count_encoder_flops(model, visible_count) + embeddings + blocks + heads


def _count_spiral_layer_flops(
    spec: SpiralSpec, level: int, input_channels: int, output_channels: int, is_adaptive: bool
) -> float:
    """Counts one convolution as the paper defines it: on all vertices of its level."""
    model, vertex_count = spec.model, spec.template.level_sizes[level]
    if not is_adaptive:
        return _count_matmul_flops(vertex_count, model.kernel_size * input_channels, output_channels)
    rank = model.compute_rank(input_channels)
    # Each step adds the number of terms that it sums for one vertex and one of the `rank` channels.
    term_count = model.kernel_size * output_channels + 2 * rank / MAX_GROUPS
    if rank != input_channels:
        term_count += input_channels
    if model.gate:
        term_count += rank
    if model.gate or model.weights != "none":
        term_count += model.kernel_size
    if model.pooling:
        term_count += model.compute_pooled_length(level, spec.template)
    return _count_matmul_flops(vertex_count, rank, term_count)


def count_spiral_autoencoder_flops(spec: SpiralSpec) -> float:
    model, widths = spec.model, spec.model.widths
    code_layers = 2 * _count_matmul_flops(1, spec.template.level_sizes[-1] * widths[-1], model.latent)
    total = code_layers + _count_spiral_layer_flops(spec, 0, widths[0], 3, False)
    encoder_inputs, decoder_inputs = [3, *widths[:-1]], [*widths[1:], widths[-1]]
    for level, width in enumerate(widths):
        for input_channels in (encoder_inputs[level], decoder_inputs[level]):
            total += _count_spiral_layer_flops(spec, level, input_channels, width, model.is_adaptive(level))
    return total


def count_correspondence_flops(spec: SpiralSpec) -> float:
    width, vertex_count = spec.model.widths[0], spec.template.level_sizes[0]
    convolution = _count_spiral_layer_flops(spec, 0, width, width, spec.model.variant != "static")
    dense_layers = _count_matmul_flops(vertex_count, width, 3 + width + vertex_count)  # `first`, `last` and the head
    return CORRESPONDENCE_LAYERS * convolution + dense_layers
