import dataclasses
import os

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import meshmae_jax
from helpers import EQUAL_PATCHES, SAVED_FILES, make_config_flags, preprocess, read_result, train
from meshmae_jax.config_loading import load_config
from meshmae_jax.config_resolution import resolve_config
from meshmae_jax.evaluation.evaluator import DatasetShapes
from meshmae_jax.inference.patch_predictor import PatchPredictor
from meshmae_jax.tasks.segment import Segment
from meshmae_preprocess import Mesh, read_mesh
from meshmae_preprocess.worker_pool import WorkerPool


@pytest.fixture(scope="module")
def test_paths(meshes):
    """One for each class, in the order of the classes."""
    return sorted(meshes.glob("*/test/*.ply"))


def test_probabilities_give_the_evaluated_loss(classifier, test_paths):
    probabilities = meshmae_jax.load(classifier).probabilities(test_paths)
    assert -np.log(np.diagonal(probabilities)).mean() == pytest.approx(read_result(classifier)["test_loss"], abs=1e-4)


def test_classifier_accepts_other_axis_conventions(classifier, test_paths):
    rotations = Rotation.create_group("O").as_matrix()[3::3].round()
    meshes = [read_mesh(path) for path in test_paths]
    rotated = [Mesh(mesh.vertices @ rotations[index % len(rotations)], mesh.faces) for index, mesh in enumerate(meshes)]
    model = meshmae_jax.load(classifier)
    assert np.mean(np.array(model.predict(rotated)) == model.spec.classes) >= 7 / 8


def test_segmenter_votes_over_rotations_only_if_trained_on_them(dataset, segmenter, test_paths, tmp_path):
    upright = meshmae_jax.load(segmenter)
    assert not upright.spec.votes_turned
    flags = make_config_flags("segment", dataset, init__checkpoint=segmenter, augment__rotation="flip")
    resolved = resolve_config(load_config("segment", flags), tmp_path)
    assert resolved.task.spec.votes_turned

    task = Segment(dataclasses.replace(upright.spec, votes_turned=True))
    shapes = DatasetShapes(task, resolved.source, resolved.splits["test"])
    loss = task.evaluate(upright.params, shapes, baseline=0).values["loss"]
    model = PatchPredictor(upright.checkpoint, upright.params, task)
    labels = np.concatenate([np.loadtxt(path.with_suffix(".seg")) for path in test_paths])
    probabilities = np.concatenate(model.probabilities(test_paths))
    true_class_probabilities = probabilities[np.arange(len(labels)), np.searchsorted(model.spec.classes, labels)]
    assert -np.log(true_class_probabilities).mean() == pytest.approx(loss, abs=1e-3)
    assert np.abs(probabilities - np.concatenate(upright.probabilities(test_paths))).max() > 0.05


def test_embedding_is_independent_of_batch_position_and_unit(pretrained, test_paths):
    model = meshmae_jax.load(pretrained)
    together, meshes = model.embed(test_paths), [read_mesh(path) for path in test_paths]
    assert together.shape == (8, 32) and model.embed([]).shape == (0, 32)
    np.testing.assert_allclose(model.embed([meshes[5]])[0], together[5], atol=1e-5)
    moved = model.embed([Mesh(mesh.vertices * 1000 + 5e4, mesh.faces) for mesh in meshes])
    assert np.abs(moved - together).max() < 1e-3


def test_face_embeddings_follow_their_faces(pretrained):
    mesh = read_mesh(SAVED_FILES / "geo_torus.obj")
    [embeddings] = meshmae_jax.load(pretrained).embed_faces([mesh])
    centres = mesh.vertices[mesh.faces].mean(axis=1)
    neighbors = KDTree(centres).query(centres, k=2)[1][:, 1]
    shuffled = np.random.default_rng(0).permutation(len(centres))
    near, far = (np.linalg.norm(embeddings - embeddings[others], axis=1).mean() for others in (neighbors, shuffled))
    assert embeddings.shape == (len(mesh.faces), 32) and near < 0.6 * far


def test_bad_mesh_raises_with_its_name(classifier):
    with pytest.raises(ValueError, match=r"refuse_07\.obj: vertex index"):
        meshmae_jax.load(classifier).predict([SAVED_FILES / "refuse_07.obj"])


def test_mesh_that_crashes_its_worker_fails_alone(classifier, test_paths):
    class ExitsWhenUnpickled(str):
        def __reduce_ex__(self, protocol):
            return os._exit, (3,)

    model = meshmae_jax.load(classifier)
    with WorkerPool(1, preload="meshmae_jax.inference.preparation") as pool:
        predictor = PatchPredictor(model.checkpoint, model.params, model.task, pool)
        crashed, finished = predictor.stream_predictions([ExitsWhenUnpickled(), test_paths[0]])
    assert "exit status 3" in crashed.failure and finished.value.values == model.predict(test_paths[:1])[0]


def test_reconstruction_lies_where_the_masked_patches_were(pretrained):
    mesh = read_mesh(SAVED_FILES / "geo_far_from_origin.obj")
    [result] = meshmae_jax.load(pretrained).stream_reconstructions([mesh], [0.5], seed=0)
    [(visible, points)] = result.value
    assert len(visible.faces) / 64 == len(points) / 45
    weights = np.random.default_rng(0).dirichlet([1, 1, 1], 100)
    surface = KDTree((weights @ mesh.vertices[mesh.faces]).reshape(-1, 3))
    assert surface.query(visible.vertices)[0].max() < 0.1
    assert surface.query(points)[0].mean() < min(0.2, 0.8 * KDTree(visible.vertices).query(points)[0].mean())


def test_classifier_uses_four_variants_in_evaluation_and_prediction(meshes, classifier, test_paths, tmp_path):
    preprocess("patches", meshes, tmp_path / "dataset", "--variants", 6, *EQUAL_PATCHES)
    result = train("classify", tmp_path / "dataset", tmp_path / "run", init__checkpoint=classifier, epochs=0)
    model = meshmae_jax.load(tmp_path / "run")
    assert model.spec.preprocessing.variants == 4
    assert -np.log(np.diagonal(model.probabilities(test_paths))).mean() == pytest.approx(result["test_loss"], abs=1e-4)
