import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from meshmae_preprocess import Mesh, write_mesh
from meshmae_preprocess.attributes.landmarks import Landmarks
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.closest_point import build_aabb_tree, compute_surface_distances
from meshmae_preprocess.geometry.procrustes import fit_similarity
from meshmae_preprocess.geometry.topology import compute_topology, remove_unreferenced_vertices
from meshmae_preprocess.procedural import concatenate_meshes, make_box
from meshmae_preprocess.registration.atlas import make_atlas
from meshmae_preprocess.registration.landmark_model import fit_landmark_model
from meshmae_preprocess.registration.specimens import Registrar, Specimen, register_specimen
from meshmae_preprocess.registration.surface import cluster_vertices
from registration_helpers import (
    BUMP_DIRECTIONS,
    LANDMARK_NAMES,
    compute_mean_distance,
    compute_positions,
    keep_faces,
    make_pose,
    make_specimen,
)

SCAN, TRUE_VERTICES = make_specimen(1, vertex_count=1500), make_specimen(1).vertices
TRUE_LANDMARKS = compute_positions(BUMP_DIRECTIONS, 1)


@pytest.fixture(scope="module")
def registrar():
    atlas = make_atlas(make_specimen(0))
    landmarks = atlas.to_file.apply_inverse(compute_positions(BUMP_DIRECTIONS, 0))
    return Registrar(atlas, fit_landmark_model(atlas.mean, [atlas.mean.vertices], [landmarks]))


@pytest.fixture
def register(registrar, tmp_path):
    def register_mesh(mesh, pose=np.asarray, landmarks=None, **fields):
        write_mesh(tmp_path / "scan.ply", Mesh(pose(mesh.vertices), mesh.faces))
        given = None if landmarks is None else Landmarks(landmarks, LANDMARK_NAMES)
        return register_specimen(registrar._replace(**fields), Specimen(str(tmp_path / "scan.ply"), given))

    return register_mesh


def test_registration_recovers_correspondences_in_any_pose_and_unit(register):
    pose, template = make_pose(0, scale=370.0), make_specimen(0).vertices
    soup = Mesh(SCAN.vertices[SCAN.faces[:, ::-1]].reshape(-1, 3), np.arange(SCAN.faces.size).reshape(-1, 3))
    result = register(soup, pose)
    rigid_error = compute_mean_distance(fit_similarity(template, TRUE_VERTICES).apply(template), TRUE_VERTICES)
    assert compute_mean_distance(result.vertices, pose(TRUE_VERTICES)) / 370 < 0.4 * rigid_error
    assert compute_mean_distance(result.landmarks, pose(TRUE_LANDMARKS)) / 370 < 0.025
    assert result.quality.classify() == ("ok", "") and result.quality.folded_fraction == 0
    tree = build_aabb_tree(SCAN.vertices @ (pose(np.eye(3)) - pose(np.zeros(3))) + pose(np.zeros(3)), SCAN.faces)
    np.testing.assert_allclose(result.distances, compute_surface_distances(tree, result.vertices), atol=1e-6)


def test_registration_ignores_a_hole_an_inner_surface_and_an_extra_part(register):
    outer = keep_faces(SCAN, np.linalg.norm(SCAN.vertices - TRUE_LANDMARKS[0], axis=1) > 0.5)
    inner, pose = Mesh(0.7 * SCAN.vertices, SCAN.faces[:, ::-1]), make_pose(1)
    result = register(concatenate_meshes([outer, inner, make_box((0, 0, -1.5), (0.6, 0.6, 0.4))]), pose)
    assert compute_mean_distance(result.vertices, pose(TRUE_VERTICES)) < 0.05
    assert result.landmark_sources[0] == "extrapolated" and result.quality.scan_coverage < 0.75


def test_thorough_search_locates_a_fragment(register):
    pose, scan = make_pose(2), make_specimen(0, vertex_count=1500)
    result = register(keep_faces(scan, scan.vertices[:, 0] > 0.3), pose)
    assert compute_mean_distance(result.vertices, pose(make_specimen(0).vertices)) < 0.03
    assert result.quality.classify()[0] == "check"


def test_mirrored_scan_gives_the_templates_side_and_landmarks_on_itself(register):
    pose = make_pose(3)
    result = register(Mesh(SCAN.vertices * [1, -1, 1], SCAN.faces), pose, allows_mirroring=True)
    assert result.is_mirrored and compute_mean_distance(result.landmarks, pose(TRUE_LANDMARKS * [1, -1, 1])) < 0.025
    to_truth = fit_similarity(result.vertices, TRUE_VERTICES)
    assert compute_mean_distance(to_truth.apply(result.vertices), TRUE_VERTICES) < 0.04
    assert compute_mean_distance(to_truth.apply(result.mirrored_landmarks), TRUE_LANDMARKS) < 0.04


def test_landmark_that_no_template_has_stays_missing_unless_given(register, registrar):
    mean, given = registrar.atlas.mean, TRUE_LANDMARKS.copy()
    landmarks = registrar.landmark_model.predict(mean.vertices)
    landmarks[:2], given[1] = np.nan, np.nan
    result = register(SCAN, landmarks=given, landmark_model=fit_landmark_model(mean, [mean.vertices], [landmarks]))
    np.testing.assert_allclose(result.landmarks, given, atol=1e-12)
    assert result.landmark_sources[:2] == ("given", "missing")
    assert compute_mean_distance(result.vertices, TRUE_VERTICES) < 0.05


def test_given_landmarks_pull_the_surface_and_missing_ones_are_estimated(register, registrar):
    given = TRUE_LANDMARKS.copy()
    given[0], given[1] = compute_positions(Rotation.from_rotvec([0.12, 0, 0]).apply(BUMP_DIRECTIONS[:1]), 1), np.nan
    result = register(SCAN, landmarks=given * [-1, -1, 1])  # in RAS, though the file does not say so
    anchor = (registrar.landmark_model.interpolation @ result.vertices)[0]
    assert np.linalg.norm(anchor - given[0]) < 0.5 * np.linalg.norm(TRUE_LANDMARKS[0] - given[0])
    np.testing.assert_allclose(result.landmarks[[0, 2]], given[[0, 2]], atol=1e-12)
    assert result.landmark_sources[:2] == ("given", "estimated")
    assert np.linalg.norm(result.landmarks[1] - TRUE_LANDMARKS[1]) < 0.06


@pytest.mark.parametrize(
    ("landmarks", "message"),
    [(10 * TRUE_LANDMARKS, "check their unit"), (np.roll(TRUE_LANDMARKS, 1, axis=0), "check their order")],
)
def test_implausible_landmarks_are_rejected(register, landmarks, message):
    with pytest.raises(InputError, match=message):
        register(SCAN, landmarks=landmarks)


def test_landmark_model_learns_a_shape_dependent_offset_despite_an_outlier():
    template, rng = make_specimen(0), np.random.default_rng(0)
    shapes = [make_specimen(seed).vertices for seed in range(21)]
    truths = np.array([shape[[300]] + 0.5 * (shape[[300]] - shape[[266]]) for shape in shapes])
    given = truths[:20].copy()
    given[0], given[1] = given[0] + rng.normal(size=3), np.nan
    model = fit_landmark_model(template, shapes[:20], list(given))
    without_regression = model._replace(coefficients=np.zeros_like(model.coefficients))
    errors = [
        compute_mean_distance(np.array([each.predict(shape) for shape in shapes]), truths)
        for each in (model, without_regression)
    ]
    assert errors[0] < 0.8 * errors[1] and errors[1] < 0.02


def test_cluster_vertices_keeps_both_sides_of_a_thin_wall():
    outer = make_specimen(0, vertex_count=6000)
    wall = concatenate_meshes([outer, Mesh(0.99 * outer.vertices, outer.faces[:, ::-1])])
    reduced = remove_unreferenced_vertices(cluster_vertices(Mesh(wall.vertices, wall.faces.astype(np.int32)), 5000))
    assert 3000 < len(reduced.faces) < 7000 and compute_topology(reduced).component_count == 2
    assert compute_surface_distances(build_aabb_tree(*wall), reduced.vertices).mean() < 0.003


def test_shape_model_completes_a_missing_part_better_than_its_mean(register):
    shapes = np.array([make_specimen(seed).vertices for seed in range(2, 42)])
    mean = Mesh(shapes.mean(axis=0), make_specimen(0).faces)
    _, deviations, directions = np.linalg.svd((shapes - mean.vertices).reshape(40, -1) / 40**0.5, full_matrices=False)
    components = (directions[:12].T * deviations[:12]).reshape(-1, 3, 12)
    scan, pose, is_missing = keep_faces(SCAN, SCAN.vertices[:, 0] < 0.7), make_pose(4), TRUE_VERTICES[:, 0] > 0.7
    model_error, mean_error = (
        compute_mean_distance(
            register(scan, pose, atlas=make_atlas(mean, basis), landmark_model=None).vertices[is_missing],
            pose(TRUE_VERTICES)[is_missing],
        )
        for basis in (components, None)
    )
    assert model_error < min(0.02, 0.5 * mean_error)
