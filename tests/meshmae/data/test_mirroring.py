import numpy as np

from meshmae_jax.architecture import Architecture
from meshmae_jax.data.mirroring import find_mirror, mirror_example
from meshmae_jax.spec import Spec
from meshmae_preprocess.dataset.examples import make_geometry_example
from meshmae_preprocess.features import compute_face_features
from meshmae_preprocess.patches import PATCH_FACES
from meshmae_preprocess.procedural import make_ellipsoid
from meshmae_preprocess.remesh.remesher import generate_variants
from meshmae_preprocess.settings import Settings


def get_centroids(example):
    return example["vertices"][:, PATCH_FACES].mean(axis=2)


def make_examples(compute_labels):
    """The shape is symmetric along y only."""
    mesh = make_ellipsoid((0, 0, 0), (1, 1, 1))
    x, y, z = mesh.vertices.T
    mesh = mesh._replace(vertices=np.column_stack([x - y**2, 1.5 * y, z * (1.2 + x) + 0.8 * y**2]))
    examples = [make_geometry_example(patches, False) for patches in generate_variants(mesh, Settings(variants=3))]
    return [
        example | {"face_labels": compute_labels(get_centroids(example)), "face_attributes": {}} for example in examples
    ]


def label_sides(centroids):
    return np.digitize(centroids[..., 1] / centroids[..., 1].max(), [0.3, 0.7])


def test_mirror_swaps_left_and_right_and_keeps_middle():
    assert find_mirror(make_examples(label_sides), 3, keeps_pose=True) == (1, (2, 1, 0))


def test_label_without_mirror_image_disables_mirroring():
    examples = make_examples(lambda centroids: (centroids[..., 1] > 0.9).astype(int))
    assert find_mirror(examples, 2, keeps_pose=True)[1] == ()


def test_mirrored_example_has_outward_faces_and_labels_of_its_new_sides():
    example = make_examples(lambda centroids: 10 * label_sides(centroids))[0]
    example["face_labels"][0] = -1
    example["face_attributes"] = {"height": get_centroids(example)[..., 2:]}
    spec = Spec("segment", Architecture(), classes=(0, 10, 20), mirror_axis=1, mirrored_classes=(2, 1, 0))
    mirrored = mirror_example(example, spec)
    assert np.mean(mirrored["face_labels"][1:] == 10 * label_sides(get_centroids(mirrored))[1:]) > 0.99
    assert (mirrored["face_labels"][0] == -1).all()
    np.testing.assert_allclose(mirrored["face_attributes"]["height"], get_centroids(mirrored)[..., 2:], atol=1e-6)
    features = compute_face_features(mirrored["vertices"], mirrored["vertex_ids"])
    assert np.sum(features[..., :1] * features[..., 1:4] * get_centroids(mirrored)) > 0  # three times the volume
