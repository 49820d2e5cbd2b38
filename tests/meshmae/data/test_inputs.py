import jax
import numpy as np
from scipy.spatial.transform import Rotation

from helpers import GOLDEN
from meshmae_jax.data.augmentation import Augmentation, rotate_180_degrees
from meshmae_jax.data.inputs import make_example_keys, make_inputs
from meshmae_jax.data.packing import Layout, pack
from meshmae_preprocess.features import compute_face_features
from model_helpers import BLOB_PATCHES, make_small_spec, read_blob_example

compiled_make_inputs = jax.jit(make_inputs, static_argnums=(1, 2))


def make_blob_batch(transform_vertices=lambda vertices: vertices):
    example = read_blob_example() | {"vertices": transform_vertices(read_blob_example()["vertices"])}
    return pack([[example]], Layout(1, BLOB_PATCHES, 1), make_small_spec())


def test_make_inputs_matches_golden_features():
    expected, (inputs, _) = (
        np.load(GOLDEN / "meshmae_expected.npz"),
        compiled_make_inputs(make_blob_batch(), "reference"),
    )
    np.testing.assert_allclose(inputs.features[0], expected["features"], atol=2e-5)
    np.testing.assert_allclose(inputs.features[0, ..., 0], expected["features"][..., 0], rtol=1e-4)
    np.testing.assert_allclose(inputs.centres[0], expected["patch_centers"], atol=2e-5)


def test_make_inputs_computes_features_of_augmented_vertices():
    batch = make_blob_batch()
    keys = jax.jit(make_example_keys)(jax.random.key(0), batch)
    inputs, _ = jax.device_get(compiled_make_inputs(batch, "centred", Augmentation(0.1, 0.1, "any"), keys))
    [vertices] = np.float64(inputs.offsets + inputs.centres[:, :, None])
    expected = compute_face_features(vertices, read_blob_example()["vertex_ids"])
    np.testing.assert_allclose(inputs.features[0], expected, atol=1e-3)
    unaugmented_inputs, _ = compiled_make_inputs(batch, "centred")
    angle_features = slice(4, 7)
    assert np.abs(inputs.features - unaugmented_inputs.features)[..., angle_features].mean() > 0.01


def test_principal_frame_is_invariant_to_rotation_scale_and_translation():
    rotation = Rotation.random(rng=0).as_matrix()
    actual, _ = compiled_make_inputs(make_blob_batch(lambda vertices: 3 * vertices @ rotation + 1), "principal")
    expected, _ = compiled_make_inputs(make_blob_batch(), "principal")
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=2e-3), actual, expected)


def test_rotate_180_degrees_gives_inputs_of_rotated_mesh():
    inputs, _ = compiled_make_inputs(make_blob_batch(), "centred")
    for index, signs in {5: (1, -1, -1), 2: (-1, 1, -1), 3: (-1, -1, 1), 4: (1, 1, 1)}.items():
        actual = jax.jit(rotate_180_degrees)(inputs, np.array([[index]]))
        expected, _ = compiled_make_inputs(make_blob_batch(lambda vertices, signs=signs: vertices * signs), "centred")
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), actual, expected)
