import numpy as np

from geometry_helpers import make_sphere, to_trimesh
from helpers import GOLDEN
from meshmae_preprocess import Mesh, read_mesh
from meshmae_preprocess.geometry.sampling import interpolate_positions
from meshmae_preprocess.geometry.topology import find_twins
from meshmae_preprocess.patches import Patches, detect_subdivision_patches, get_patch_face_indices, subdivide_base_mesh


def test_subdivide_base_mesh_shares_vertices_and_is_detected():
    base = make_sphere(0)
    vertex_ids, faces, weights = subdivide_base_mesh(base.faces, find_twins(base.faces))
    patches = Patches(interpolate_positions(base, faces, weights), vertex_ids)
    surface = to_trimesh(patches.mesh)
    assert surface.is_watertight and len(patches.vertices) == 642
    np.testing.assert_allclose(surface.area_faces, to_trimesh(base).area / (20 * 64))
    np.testing.assert_array_equal(patches.stored_mesh.faces, patches.mesh.faces[get_patch_face_indices(20)])
    np.testing.assert_array_equal(detect_subdivision_patches(patches.stored_mesh).vertex_ids, vertex_ids)


def test_detect_subdivision_patches_rejects_other_face_order():
    blob = read_mesh(GOLDEN / "blob-0.obj")
    assert detect_subdivision_patches(blob) is not None
    assert detect_subdivision_patches(Mesh(blob.vertices, blob.faces[::-1])) is None
