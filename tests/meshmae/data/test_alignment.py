import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from meshmae_jax.data.alignment import fit_alignment
from meshmae_preprocess.procedural import make_starfish

SAMPLE = np.array([make_starfish(np.random.default_rng(seed), rings=8).vertices for seed in range(20)])
ALIGNMENT = fit_alignment(SAMPLE)


def align(alignment, positions):
    return alignment.estimate_transform(positions).apply(positions)


def move_randomly(positions, rng, factor=1.0):
    return factor * (Rotation.random(rng=rng).apply(positions) + 1000 * rng.normal(size=3))


@given(st.integers(0, 10**6), st.sampled_from([1, 1e-3, 0.1, 1000, 1 / 25.4]))
def test_aligned_mesh_is_independent_of_pose_and_unit(seed, factor):
    mesh = SAMPLE[seed % len(SAMPLE)]
    moved = move_randomly(mesh, np.random.default_rng(seed), factor)
    transform = ALIGNMENT.estimate_transform(moved)
    np.testing.assert_allclose(transform.apply(moved), align(ALIGNMENT, mesh), atol=1e-6)
    np.testing.assert_allclose(transform.apply_inverse(transform.apply(moved)), moved, atol=1e-8 * factor)


def test_alignment_keeps_plausible_size_and_never_reflects():
    assert ALIGNMENT.estimate_transform(1.15 * SAMPLE[0]).scale == 1
    assert np.linalg.det(ALIGNMENT.estimate_transform(SAMPLE[0] * [-1, 1, 1]).rotation) == pytest.approx(1)


def test_aligned_training_set_hardly_moves():
    displacement = np.abs([align(ALIGNMENT, mesh) - mesh for mesh in SAMPLE]).mean()
    assert displacement < 0.2 * np.abs(SAMPLE - SAMPLE.mean(axis=0)).mean()


def test_unaligned_training_set_in_mixed_units_keeps_only_its_shape_variance():
    rng = np.random.default_rng(0)
    moved = np.array([move_randomly(mesh, rng, 1e-3 if index % 4 else 1) for index, mesh in enumerate(SAMPLE)])
    alignment = fit_alignment(moved)
    aligned = 1000 * np.array([align(alignment, mesh) for mesh in moved])
    assert aligned.var(axis=0).sum() == pytest.approx(SAMPLE.var(axis=0).sum(), rel=0.15)
