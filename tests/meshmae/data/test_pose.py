"""The choice of frame and the pose model, on synthetic shapes that consist of boxes."""

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from meshmae_jax.data import pose, pose_descriptors, pose_frame, pose_regression
from meshmae_jax.data.pose_descriptors import AXIS_ROTATIONS
from meshmae_preprocess.patches import PATCH_FACES, PATCH_GRID

# Each box is its centre and its size. Every shape is symmetric in the plane x = 0.
CHAIR = [([0, 0, 0], [1, 1, 0.2]), ([0, 0.45, 0.6], [1, 0.1, 1]), ([0, 0, -0.4], [0.2, 0.2, 0.6])]
BED = [([0, 0, 0], [1.4, 2, 0.4]), ([0, 1.05, 0.3], [1.4, 0.1, 1])]
SQUARE_TABLE = [([0, 0, 0], [2, 2, 0.1]), ([0, 0, -0.6], [0.3, 0.3, 1.1])]
ARCH = [([0, 0.6, 0], [2, 0.3, 0.4]), ([-1.2, 0, 0], [0.4, 1.2, 0.4]), ([1.2, 0, 0], [0.4, 1.2, 0.4])]
UNIT_CUBE_TRIANGLES = trimesh.creation.box().triangles
Y_UP = Rotation.from_euler("x", 90, degrees=True).as_matrix().round()


def make_example(boxes, rng, box_labels=None):
    """Returns a variant with one patch for each triangle of `boxes`, whose sizes and proportions vary at random."""
    triangles = [UNIT_CUBE_TRIANGLES * np.multiply(size, rng.uniform(0.97, 1.03)) + centre for centre, size in boxes]
    vertices = (PATCH_GRID / 8) @ np.concatenate(triangles) * rng.uniform(0.9, 1.1, 3)
    vertices -= vertices.min(axis=(0, 1))
    patch_labels = np.repeat([] if box_labels is None else box_labels, len(UNIT_CUBE_TRIANGLES)).astype(int)
    return {
        "vertices": (vertices / vertices.max()).astype(np.float32),
        "face_labels": np.repeat(patch_labels[:, None], len(PATCH_FACES), axis=1),
    }


def make_examples(shapes, count, box_labels=None, seed=0):
    rng = np.random.default_rng(seed)
    return [make_example(shapes[index % len(shapes)], rng, box_labels) for index in range(count)]


def rotate_randomly(examples):
    rotations = Rotation.random(len(examples), 0).as_matrix()
    return [pose.rotate_example(example, rotation) for example, rotation in zip(examples, rotations, strict=True)]


def compute_descriptors(examples):
    surfaces = (pose_descriptors.make_surface(example["vertices"]) for example in examples)
    return np.array([pose_descriptors.compute_descriptor(surface) for surface in surfaces])


@pytest.fixture(scope="module")
def pose_model():
    return pose.fit_pose_model(iter(make_examples([CHAIR, BED, SQUARE_TABLE], 12)))


def test_choose_frame_keeps_upright_shapes_centred():
    assert pose_frame.choose_frame(make_examples([CHAIR, BED, SQUARE_TABLE], 12)) == "centred"


@pytest.mark.parametrize("box_labels", [None, [0, 1, 2]])
def test_choose_frame_uses_principal_axes_for_arbitrary_rotations(box_labels):
    assert pose_frame.choose_frame(rotate_randomly(make_examples([ARCH], 16, box_labels))) == "principal"


@pytest.mark.parametrize(
    ("box_labels", "expected"),
    [
        ([0, 1, 2], "centred"),
        ([-1, 11, 21], "centred"),
        ([0, 1, 1], "principal"),
        ([0, 1, -1], "principal"),
        ([-1, -1, -1], "principal"),
        (None, "principal"),
    ],
)
def test_choose_frame_with_one_long_axis_depends_on_left_right_labels(box_labels, expected):
    assert pose_frame.choose_frame(make_examples([ARCH], 4, box_labels)) == expected


def test_choose_frame_finds_left_right_labels_in_mixed_conventions():
    examples = make_examples([ARCH], 8, [0, 1, 2])
    conventions = [np.eye(3), Y_UP, np.diag([-1.0, 1, -1]), np.diag([-1.0, 1, -1]) @ Y_UP]
    rotated = [pose.rotate_example(example, conventions[index % 4]) for index, example in enumerate(examples)]
    assert pose_frame.choose_frame(rotated) == "centred"


def test_choose_frame_finds_left_right_labels_in_common_oblique_orientation():
    rotation = Rotation.from_euler("zx", [40, 30], degrees=True).as_matrix()
    examples = [pose.rotate_example(example, rotation) for example in make_examples([ARCH], 4, [0, 1, 2])]
    assert pose_frame.choose_frame(examples) == "centred"


def test_boxes_have_planar_faces_in_any_orientation_until_they_are_bent():
    examples = rotate_randomly(make_examples([CHAIR, BED], 4))
    assert pose_frame.have_planar_faces(examples)
    bent = [{"vertices": example["vertices"] + np.roll(example["vertices"], 1, -1) ** 2} for example in examples]
    assert not pose_frame.have_planar_faces(bent)


def test_permutations_match_descriptors_of_rotated_mesh():
    [example] = rotate_randomly(make_examples([CHAIR], 1))
    expected = compute_descriptors([pose.rotate_example(example, rotation) for rotation in AXIS_ROTATIONS])
    np.testing.assert_allclose(1.0 * expected[0][pose_descriptors.PERMUTATIONS], expected, atol=1)


def test_regression_matches_dense_solution_and_refit_without_one_shape():
    descriptors = compute_descriptors(rotate_randomly(make_examples([CHAIR, BED], 5)))
    all_orientations = descriptors[:, pose_descriptors.PERMUTATIONS] / (2**0.5 * pose_descriptors.HISTOGRAM_NORM)
    training, held_out = np.concatenate(all_orientations[:-1]), all_orientations[-1]

    def compute_kernel(rows):
        return np.exp(-pose_regression.KERNEL_DECAY * np.square(rows[:, None] - training).sum(axis=-1))

    targets = np.tile(np.eye(24)[0] - 1 / 24, 4)
    system = compute_kernel(training) + pose_regression.RIDGE_PENALTY * np.eye(len(training))
    expected = compute_kernel(held_out) @ np.linalg.solve(system, targets)

    distances = pose_descriptors.compute_squared_distances(descriptors, descriptors)
    weights = pose_regression.fit_regression(distances[:-1, :, :-1]).weights
    np.testing.assert_allclose(pose_regression.compute_scores(weights, distances[-1, :, :-1]), expected, atol=1e-4)
    np.testing.assert_allclose(pose_regression.fit_regression(distances).leave_one_out_scores[-1], expected, atol=1e-4)


@pytest.mark.parametrize("boxes", [CHAIR, BED])
def test_estimate_rotations_undoes_every_axis_rotation(pose_model, boxes):
    [example] = make_examples([boxes], 1, seed=1)
    for rotation in AXIS_ROTATIONS:
        estimated = pose.estimate_rotations(pose_model, [pose.rotate_example(example, rotation)] * 3)
        np.testing.assert_array_equal(rotation @ estimated, [np.eye(3)] * 3)


def test_estimate_rotations_makes_arbitrary_rotations_upright(pose_model):
    examples = make_examples([CHAIR, BED, SQUARE_TABLE], 12, seed=1)
    for example, rotation in zip(examples, Rotation.random(len(examples), 1).as_matrix(), strict=True):
        [estimated] = pose.estimate_rotations(pose_model, [pose.rotate_example(example, rotation)])
        assert np.linalg.det(estimated) == pytest.approx(1, abs=1e-5)
        assert (rotation @ estimated)[2, 2] > np.cos(np.radians(3))


def test_estimate_rotations_keeps_most_variants_of_upright_symmetric_shape(pose_model):
    for example in make_examples([SQUARE_TABLE], 4, seed=1):
        is_unchanged = (pose.estimate_rotations(pose_model, [example] * 10) == np.eye(3)).all(axis=(1, 2))
        assert is_unchanged[0] and is_unchanged.sum() > 5


def test_estimate_rotations_distributes_ambiguous_rotations_over_variants(pose_model):
    [table] = make_examples([SQUARE_TABLE], 1, seed=1)
    rotations = Y_UP @ pose.estimate_rotations(pose_model, [pose.rotate_example(table, Y_UP)] * 8)
    upright_rotations = rotations[rotations[:, 2, 2] == 1]
    assert rotations[0, 2, 2] == 1 and len(upright_rotations) >= 6
    assert len(np.unique(upright_rotations, axis=0)) >= 2  # The table is only nearly square.


def test_fit_pose_model_learns_from_one_shape():
    training, new = make_examples([CHAIR], 2)
    [estimated] = pose.estimate_rotations(pose.fit_pose_model([training]), [pose.rotate_example(new, Y_UP)])
    np.testing.assert_array_equal(Y_UP @ estimated, np.eye(3))


def test_fit_pose_model_accepts_duplicate_and_flat_shapes():
    [chair], [sheet] = make_examples([CHAIR], 1), make_examples([[([0, 0, 0], [1, 2, 0])]], 1)
    pose_model = pose.fit_pose_model([chair, chair, sheet, sheet])
    for example in (chair, sheet):
        np.testing.assert_array_equal(pose.estimate_rotations(pose_model, [example]), [np.eye(3)])


def test_rotate_example_preserves_file_coordinates_and_other_fields():
    [example] = make_examples([CHAIR], 1, [0, 1, 2])
    example |= {"origin": np.array([5.0, -2, 100]), "scale": np.array([30.0])}
    rotation = Rotation.from_euler("xy", [20, 50], degrees=True).as_matrix()
    rotated = pose.rotate_example(example, rotation)

    expected = (example["vertices"] * example["scale"] + example["origin"]) @ rotation
    np.testing.assert_allclose(rotated["vertices"] * rotated["scale"] + rotated["origin"], expected, atol=1e-4)
    np.testing.assert_array_equal(rotated["vertices"].min(axis=(0, 1)), 0)
    assert rotated["vertices"].max() == 1
    assert rotated["vertices"].dtype == np.float32
    assert rotated["face_labels"] is example["face_labels"]


def test_choose_frame_keeps_axis_aligned_blocks_centred_although_their_moments_are_oblique():
    rng = np.random.default_rng(0)
    blocks = [[([0, 0, 0], [1, 1, 1]), (rng.choice([-0.5, 0.5], 3), [0.6, 0.6, 0.6])] for _ in range(24)]
    examples = make_examples(blocks, 24)
    assert pose_frame.choose_frame(examples) == "centred"
    assert pose_frame.choose_frame(rotate_randomly(examples)) == "principal"


def test_choose_frame_keeps_any_shared_pose_for_a_target_that_depends_on_it():
    examples = make_examples([BED], 12)
    assert [pose_frame.choose_frame(examples, keeps_pose) for keeps_pose in (False, True)] == ["principal", "centred"]
