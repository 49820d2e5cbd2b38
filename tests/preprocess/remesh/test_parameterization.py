import numpy as np

from geometry_helpers import make_sphere, to_trimesh
from meshmae_preprocess.geometry.sampling import interpolate_positions
from meshmae_preprocess.geometry.simplify import STRICT, allocate_history, collapse_edges, make_halfedge_mesh
from meshmae_preprocess.geometry.topology import find_twins
from meshmae_preprocess.patches import Patches, subdivide_base_mesh
from meshmae_preprocess.remesh.parameterization import undo_collapses


def test_undo_collapses_maps_base_mesh_onto_input_without_flips():
    sphere, base_face_count = make_sphere(3), 80
    base, history = make_halfedge_mesh(sphere), allocate_history((len(sphere.faces) - base_face_count) // 2)
    assert collapse_edges(base, base_face_count, STRICT, 0.15, history=history) == base_face_count
    remaining = base.find_remaining_faces()
    base_faces = base.mesh.faces[remaining]
    vertex_ids, patch_of_vertex, weights = subdivide_base_mesh(base_faces, find_twins(base_faces))
    faces = remaining[patch_of_vertex]
    base_positions = interpolate_positions(base.mesh, faces, weights)

    undo_collapses(history, len(sphere.faces), faces, weights)
    patches = Patches(interpolate_positions(sphere, faces, weights), vertex_ids)
    assert np.linalg.norm(patches.vertices - base_positions, axis=1).max() < 0.15
    surface = to_trimesh(patches.mesh)
    assert (surface.face_normals * surface.triangles_center).sum(axis=1).min() > 0.9
