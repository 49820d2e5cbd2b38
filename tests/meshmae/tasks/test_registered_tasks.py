"""Shape models and correspondence, from meshes to metrics and predictions."""

import numpy as np
import pytest
import scipy.spatial
from scipy.spatial.transform import Rotation

import meshmae_jax
from helpers import SHORT_RUN, enable_optimizations, preprocess, read_metric, read_result, run_command, train
from meshmae_jax import cli
from meshmae_jax.config_loading import load_config
from meshmae_jax.experiment import run
from meshmae_jax.formatting import format_summary
from meshmae_preprocess import Mesh, read_mesh, write_mesh
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.procedural import make_starfish

TRAIN_COUNT, TEST_COUNT, LATENT = 45, 6, 5


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Starfish, each in a pose of its own."""
    directory = tmp_path_factory.mktemp("registered")
    for index in range(TRAIN_COUNT + TEST_COUNT):
        rng = np.random.default_rng(index)
        mesh, path = make_starfish(rng, rings=8), directory / "meshes" / ("train" if index < TRAIN_COUNT else "test")
        path.mkdir(parents=True, exist_ok=True)
        vertices = Rotation.random(rng=rng).apply(mesh.vertices) + 200 * rng.normal(size=3)
        write_mesh(path / f"{index:03}.ply", Mesh(vertices, mesh.faces))
    preprocess("template", directory / "meshes", directory / "dataset")
    return directory


@pytest.fixture(scope="module")
def shape_model(directory):
    fields = {"model__variant": "II", "model__latent": LATENT, "optimizer__learning_rate": 1e-2}
    with enable_optimizations():
        train("autoencode", directory / "dataset", directory / "shapes", epochs=100, **fields)
    return directory / "shapes"


@pytest.fixture(scope="module")
def test_paths(directory):
    return sorted((directory / "meshes/test").iterdir())


def read_positions(paths):
    return np.array([read_mesh(path).vertices for path in paths])


def test_errors_match_predictions_and_exact_pca(directory, shape_model, test_paths):
    model, result = meshmae_jax.load(shape_model), read_result(shape_model)
    errors = np.linalg.norm([mesh.vertices for mesh in model.predict(test_paths)] - read_positions(test_paths), axis=2)
    assert result["test_error_mean"] == pytest.approx(errors.mean(), rel=1e-4)
    assert result["test_error_median"] == pytest.approx(np.median(errors), rel=5e-3)

    train_rows, test_rows = (
        np.array([model.task.align_training_mesh(mesh).ravel() for mesh in read_positions(paths)])
        for paths in ((directory / "meshes/train").iterdir(), test_paths)
    )
    basis, centred = np.linalg.svd(train_rows - train_rows.mean(0)).Vh[:LATENT], test_rows - train_rows.mean(0)
    pca_errors = np.linalg.norm((centred @ basis.T @ basis - centred).reshape(-1, 3), axis=1)
    assert result["pca_error_mean"] == pytest.approx(pca_errors.mean(), rel=1e-3)
    assert errors.mean() < 0.5 * np.linalg.norm(centred.reshape(-1, 3), axis=1).mean() < 2


def test_reconstruction_follows_the_inputs_pose_and_unit(shape_model, test_paths):
    def move(vertices):
        return Rotation.from_rotvec([2, -1, 0.5]).apply(vertices) / 1000 + 1e4

    mesh = read_mesh(test_paths[0])
    original, moved = meshmae_jax.load(shape_model).predict([mesh, Mesh(move(mesh.vertices), mesh.faces)])
    np.testing.assert_allclose(moved.vertices, move(original.vertices), rtol=0, atol=1e-6)


def test_samples_follow_training_codes(directory, shape_model):
    model = meshmae_jax.load(shape_model)
    codes, samples = model.embed(sorted((directory / "meshes/train").iterdir())), model.sample_codes(20_000)
    np.testing.assert_allclose(np.cov(samples.T), np.cov(codes.T, bias=True), atol=0.05 * codes.var(0).max())
    with pytest.raises(InputError, match=r"\(n, 5\)"):
        model.decode(np.zeros((2, 4)))


def test_accumulation_gives_the_same_losses(directory, tmp_path):
    fields = {"model__variant": "static", "model__kernel_size": 2, "data__test": False, **SHORT_RUN}
    for count in (1, 3):  # eight meshes do not divide by three, so one row is empty
        train("autoencode", directory / "dataset", tmp_path / str(count), sharding__accumulate=count, **fields)
    np.testing.assert_allclose(read_metric(tmp_path / "3", "loss"), read_metric(tmp_path / "1", "loss"), rtol=2e-3)


def test_shape_model_starts_from_checkpoint(directory, shape_model, tmp_path):
    dataset, fields = directory / "dataset", {"init__checkpoint": shape_model, "epochs": 0}
    with enable_optimizations():  # as for `shape_model`, so that its cached programs are reused
        result = train("autoencode", dataset, tmp_path / "run", **fields)
    assert result["test_error_mean"] == pytest.approx(read_result(shape_model)["test_error_mean"], rel=1e-4)
    with pytest.raises(InputError, match=r"model\.latent=6 does not match model\.latent=5"):
        train("autoencode", dataset, tmp_path / "rejected", model__latent=6, **fields)
    with pytest.raises(InputError, match="meshmae-preprocess patches"):
        train("pretrain", dataset, tmp_path / "rejected")


@pytest.fixture(scope="module")
def pca_model(directory):
    overrides = [f"--config.data.dir={directory / 'dataset'}", f"--config.model.latent={LATENT}"]
    for _ in range(2):  # the second run resumes
        run(load_config("pca", overrides), directory / "pca")
    return directory / "pca"


def test_pca_is_the_autoencoders_baseline_and_a_shape_model(pca_model, shape_model, test_paths):
    model, result, network_result = meshmae_jax.load(pca_model), read_result(pca_model), read_result(shape_model)
    assert result["test_error_mean"] == pytest.approx(network_result["pca_error_mean"], rel=1e-4)
    errors = np.linalg.norm([mesh.vertices for mesh in model.predict(test_paths)] - read_positions(test_paths), axis=2)
    assert errors.mean() == pytest.approx(result["test_error_mean"], rel=1e-4)
    assert result["test_error_mean"] < result["baseline_error_mean"]
    codes = model.sample_codes(3)
    np.testing.assert_allclose(model.embed(model.decode(codes)), codes, atol=0.02 * np.abs(codes).max())
    for factor, winner in ((0.9, "the network"), (1.1, "PCA")):
        summary = format_summary({"test_error_mean": factor, "pca_error_mean": 1.0})
        assert summary[-1].startswith(winner)


def test_morphometrics_exports_scores_and_procrustes_coordinates(directory, pca_model, tmp_path):
    paths = sorted((directory / "meshes/train").iterdir())
    assert run_command(cli.main, "morphometrics", pca_model, paths[0].parent, "--out", tmp_path) == 0
    scores, coordinates, components = (
        np.genfromtxt(tmp_path / f"{name}.csv", delimiter=",")[1:, 1:]
        for name in ("scores", "procrustes", "components")
    )
    centred = read_positions(paths) - read_positions(paths).mean(axis=1, keepdims=True)
    np.testing.assert_allclose(scores[:, 0], np.linalg.norm(centred, axis=(1, 2)), rtol=1e-6)
    np.testing.assert_allclose(scores[:, 1:], meshmae_jax.load(pca_model).embed(paths), atol=1e-2)
    np.testing.assert_allclose(components[:, 0], scores[:, 1:].std(axis=0), rtol=1e-3)
    shapes = coordinates.reshape(len(paths), -1, 3)
    np.testing.assert_allclose(shapes[0], scipy.spatial.procrustes(shapes[0], centred[0])[0], atol=1e-6)
    assert scipy.spatial.procrustes(shapes[0], centred[0])[2] < 1e-10
    assert Rotation.align_vectors(shapes.mean(axis=0), shapes[0])[0].magnitude() < 0.01
    assert (tmp_path / "modes.png").exists()


def test_linear_model_of_a_network_spans_its_shapes(shape_model):
    model = meshmae_jax.load(shape_model)
    mean, components = model.compute_linear_model()
    offsets = np.array([(mesh.vertices - mean.vertices).ravel() for mesh in model.sample(200, seed=1)])
    basis = components.reshape(-1, components.shape[2])
    codes = np.linalg.lstsq(basis, offsets.T)[0]
    assert np.abs(basis @ codes - offsets.T).mean() < 0.05 * np.abs(offsets).mean()
    np.testing.assert_allclose(codes[:LATENT].std(axis=1), 1, atol=0.2)


def test_correspondence_metrics_match_predictions_and_controls(directory, test_paths, tmp_path):
    fields = {"epochs": 40, "optimizer__learning_rate": 2e-2, "log_every": 60}
    with enable_optimizations():
        result = train("correspond", directory / "dataset", tmp_path / "run", **fields)
    assert run_command(cli.main, "predict", tmp_path / "run", *test_paths, "--pictures", "--out", tmp_path / "out") == 0
    matches = np.array([np.loadtxt(tmp_path / f"out/{path.stem}.map", int) for path in test_paths])
    assert 0.5 < result["test_accuracy"] == pytest.approx((matches == np.arange(160)).mean())
    curve = result["test_geodesic_curve"]
    assert curve[0] == pytest.approx(result["test_accuracy"]) and curve == sorted(curve)
    assert (tmp_path / "run/test_geodesic.png").exists()
    assert result["static_parameters"] < result["parameters"] == result["constant_parameters"]
    constant_predictions = meshmae_jax.load(tmp_path / "run/constant").predict(test_paths[:2])
    assert np.array_equal(*constant_predictions)
    assert result["constant_test_accuracy"] == pytest.approx((constant_predictions[0] == np.arange(160)).mean())
