import tracemalloc

import numpy as np
import pytest

from geometry_helpers import make_soup, make_sphere
from meshmae_preprocess import Mesh
from meshmae_preprocess.attributes.transfer import LabelTransfer
from meshmae_preprocess.geometry.mesh import MeshFile
from meshmae_preprocess.procedural import concatenate_meshes
from meshmae_preprocess.remesh.remesher import generate_variants
from meshmae_preprocess.settings import Settings


def make_transfer(mesh):
    return LabelTransfer(MeshFile(mesh, np.arange(len(mesh.faces), dtype=np.int32)), as_stored=False)


def remesh(mesh):
    return next(generate_variants(mesh, Settings(variants=1)))


def label_hemispheres(mesh):
    return (mesh.vertices[mesh.faces, 2].mean(axis=1) > 0).astype(np.int64)


@pytest.mark.parametrize("distance", [10, 1e8])
def test_label_transfer_gives_stray_face_nearest_label_and_no_area(distance):
    sphere = make_sphere(3)
    mesh = concatenate_meshes([sphere, make_soup(np.eye(3) + np.array([0, 0, distance]))])
    patches, labels = remesh(mesh), label_hemispheres(sphere)
    expected = make_transfer(sphere).transfer_labels(labels, patches)
    actual = make_transfer(mesh).transfer_labels(np.append(labels, 7), patches)
    np.testing.assert_array_equal(actual.face_labels, expected.face_labels)
    np.testing.assert_array_equal(actual.original_slots[:-1], expected.original_slots)
    np.testing.assert_allclose(actual.original_areas, np.append(expected.original_areas, 0))
    assert actual.face_labels.ravel()[actual.original_slots[-1]] == 1


def test_label_transfer_takes_no_label_from_zero_area_face():
    sphere = make_sphere(3)
    is_in_hole = (sphere.faces == 0).any(axis=1)
    # Faces collapsed to the vertex above a hole's cap are the closest ones to the middle of that cap.
    mesh = Mesh(np.vstack([sphere.vertices, [np.nan] * 3]), np.where(is_in_hole[:, None], 0, sphere.faces))
    patches = remesh(mesh)
    transferred = make_transfer(mesh).transfer_labels(is_in_hole.astype(np.int64), patches)
    assert not transferred.face_labels.any()
    matched_triangles = patches.vertices[patches.mesh.faces[transferred.original_slots[is_in_hole]]]
    assert np.linalg.norm(matched_triangles - sphere.vertices[0], axis=2).max() < 0.15


def test_label_transfer_needs_under_120_bytes_per_face():
    sphere = make_sphere(3)
    patches, large = remesh(sphere), concatenate_meshes([sphere] * 400)
    make_transfer(sphere).match_faces(patches)  # loads the kernels
    tracemalloc.start()
    try:
        transfer = make_transfer(large)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 120 * len(large.faces)
    matches = transfer.match_faces(patches)
    assert matches.dtype == np.int32
    np.testing.assert_array_equal(matches, np.tile(make_transfer(sphere).match_faces(patches), 400))
