"""Statistics of a sample of the training meshes."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Float, Int

from meshmae_jax.data.packing import stack_inputs
from meshmae_jax.data.source import DataSource
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.features import NUM_FEATURES, compute_face_features, compute_patch_centres
from meshmae_preprocess.geometry.mesh import Indices

FACE_STRIDE = 7  # coprime to the 64 faces of a patch, so that the sample has each position equally often
MIN_STD = 1e-6


def subsample_evenly(shapes: Indices, max_count: int) -> Int[np.ndarray, " sample"]:
    return shapes[np.linspace(0, len(shapes) - 1, min(max_count, len(shapes))).astype(int)]


def read_sample(source: DataSource, shapes: Indices, max_count: int, fields: Sequence[str] = ()) -> list[Example]:
    """Reads the geometry and the extra `fields` of the first variant of up to `max_count` shapes."""
    records = source.shapes.starts[subsample_evenly(shapes, max_count)]
    return source.map_reads(lambda record: source.read(record, ("vertices", "vertex_ids", *fields)), records)


def compute_feature_statistics(
    examples: Sequence[Example], normalize_area: bool, transform: Callable[[jax.Array], jax.Array] | None
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns each feature's mean and standard deviation after `transform`.

    With `normalize_area`, each mesh is first scaled to a root mean square radius of 1, as the model's frame does.
    """
    features = np.concatenate([_compute_features(example, normalize_area) for example in examples])
    features = features.reshape(-1, NUM_FEATURES)[::FACE_STRIDE].astype(np.float32)
    if transform:
        features = np.asarray(jax.jit(transform)(features))
    mean, std = features.mean(axis=0, dtype=float), features.std(axis=0, dtype=float)
    mean[1:4], std[1:4] = 0.0, 3**-0.5  # those of a uniformly random normal, since the mesh may be rotated
    return tuple(mean.tolist()), tuple(np.maximum(std, MIN_STD).tolist())


def compute_input_statistics(
    examples: Sequence[Example], names: Sequence[str]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns the mean and standard deviation of each channel of the attributes `names`, without missing values."""
    stacks = [stack_inputs(example, names) for example in examples]
    values = np.ma.masked_invalid(np.concatenate(stacks, dtype=float).reshape(-1, stacks[0].shape[2]))
    mean, std = values.mean(axis=0).filled(0), values.std(axis=0).filled(0)
    return tuple(mean.tolist()), tuple(np.where(std > 0, std, 1).tolist())


def _compute_features(example: Example, normalize_area: bool) -> Float[np.ndarray, "patches 64 10"]:
    features = compute_face_features(example["vertices"], example["vertex_ids"])
    if normalize_area:
        patch_areas = features[..., 0].sum(axis=1)
        covariance = np.cov(compute_patch_centres(example["vertices"]).T, aweights=patch_areas, bias=True)
        features[..., 0] /= np.trace(covariance)
    return features
