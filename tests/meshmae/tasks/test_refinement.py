import numpy as np
import pytest
import trimesh

from geometry_helpers import make_soup
from meshmae_jax.tasks.face_values import FaceValues
from meshmae_jax.tasks.refinement import BoundaryRefiner, fit_boundary_costs
from meshmae_preprocess import Mesh
from meshmae_preprocess.attributes.transfer import LabelTransfer
from meshmae_preprocess.io import validate_mesh
from meshmae_preprocess.remesh.remesher import generate_variants
from meshmae_preprocess.settings import Settings


def make_box_example(subdivisions, convert=lambda mesh: mesh):
    """Returns a cube whose top has the label 1."""
    box = trimesh.creation.box()
    for _ in range(subdivisions):
        box = box.subdivide()
    mesh = convert(Mesh(np.array(box.vertices), np.array(box.faces, np.int32)))
    [patches] = generate_variants(mesh, Settings(variants=1, whole_surface=True))
    labels = (box.triangles_center[:, 2] > box.bounds[1, 2] - 1e-6).astype(np.int64)
    fields = LabelTransfer(validate_mesh(mesh), False).transfer_labels(labels, patches, votes=True)._asdict()
    return fields | {"vertices": patches.vertices[patches.vertex_ids]}


@pytest.mark.parametrize("subdivisions", [2, 4])
def test_boundary_moves_to_crease_and_specks_vanish(subdivisions):
    example, rng = make_box_example(subdivisions), np.random.default_rng(0)
    costs = fit_boundary_costs([example] * 3, (0, 1))
    logits = 2 * example["face_labels"] - 1 + rng.normal(0, 0.8, (len(example["vertices"]), 1))
    probabilities = np.stack([1 / (1 + np.exp(logits)), 1 / (1 + np.exp(-logits))], axis=-1).astype(np.float32)
    refiner = BoundaryRefiner(FaceValues([example], [probabilities]), example, costs)
    assert np.mean(refiner.refine_classes(0.0) == example["original_labels"]) < 0.97
    np.testing.assert_array_equal(refiner.refine_classes(0.8), example["original_labels"])


def test_edges_depend_on_neither_winding_nor_shared_vertices():
    expected = make_box_example(1)["original_edge_geometry"]
    actual = make_box_example(1, lambda mesh: make_soup(mesh.vertices[mesh.faces[:, ::-1]]))["original_edge_geometry"]
    np.testing.assert_allclose(np.sort(actual, axis=0), np.sort(expected, axis=0), atol=1e-5)
    assert set(expected[:, 1].round(3).tolist()) == {0, np.float32(np.pi / 2).round(3)}  # convex edges are positive


def test_large_face_averages_all_patch_faces_on_it():
    example = make_box_example(0)
    values = np.random.default_rng(0).random((*example["face_labels"].shape, 1), np.float32)
    np.testing.assert_allclose(FaceValues([example], [values]).to_array(), 0.5, atol=0.06)
