import hypothesis
import numpy as np
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from meshmae_preprocess.geometry.duplicates import RESCAN_TOLERANCE, group_duplicates
from meshmae_preprocess.geometry.mesh import Mesh
from meshmae_preprocess.procedural import make_box, make_starfish, revolve_profile
from meshmae_preprocess.procedural.families import FAMILIES


def export_moved(mesh, seed):
    """Returns the mesh in another pose and unit, as shuffled float32 triangles without shared vertices."""
    rng = np.random.default_rng(seed)
    vertices = (mesh.vertices @ Rotation.random(rng=rng).as_matrix() + rng.normal(0, 5, 3)) * 10 ** rng.uniform(-3, 3)
    corners = vertices[rng.permutation(mesh.faces)].astype(np.float32).astype(float).reshape(-1, 3)
    return Mesh(corners, np.arange(len(corners), dtype=np.int32).reshape(-1, 3))


def group(meshes, **options):
    return group_duplicates(meshes.__getitem__, len(meshes), **options).tolist()


@hypothesis.settings(max_examples=20)
@hypothesis.given(st.sampled_from(sorted(FAMILIES)), st.integers(0, 1000))
def test_moved_export_is_a_duplicate(family, seed):
    mesh = FAMILIES[family](np.random.default_rng(seed))
    assert group([mesh, export_moved(mesh, seed)]) == [0, 0]


def test_coarser_triangulation_joins_its_original_and_not_a_similar_shape():
    coarse, similar, fine = (
        make_starfish(np.random.default_rng(seed), rings) for seed, rings in [(0, 24), (1, 42), (0, 42)]
    )
    assert group([export_moved(coarse, 0), similar, fine]) == [2, 1, 2]


def test_mirror_image_is_no_duplicate():
    mesh = FAMILIES["blob"](np.random.default_rng(0))
    assert group([mesh, Mesh(mesh.vertices * (-1, 1, 1), mesh.faces)]) == [0, 1]


def test_many_copies_form_one_group_despite_symmetry():
    cube, cone = make_box((0, 0, 0), (1, 1, 1)), revolve_profile(np.array([(0, 0), (1, 0), (0, 2)]), 5)
    meshes = [export_moved(cone, seed) for seed in range(10)] + [cube] * 20
    assert group(meshes) == [0] * 10 + [10] * 20


def test_series_of_small_differences_does_not_chain():
    boxes = [make_box((0, 0, 0), (1, 2, 3 * 1.01**step)) for step in range(30)]
    assert 2 <= np.bincount(group(boxes)).max() <= 10


def test_rescan_needs_the_looser_tolerance():
    rng = np.random.default_rng(0)
    scan = FAMILIES["scan"](rng)
    noise = rng.normal(0, 0.003 * np.linalg.norm(np.ptp(scan.vertices, axis=0)), scan.vertices.shape)
    meshes = [scan, export_moved(Mesh(scan.vertices + noise, scan.faces), 0)]
    assert group(meshes, tolerance=0.002) == [0, 1]
    assert group(meshes, tolerance=RESCAN_TOLERANCE) == [0, 0]
