"""Open scans with a rare vertex label that only an input attribute reveals, from files to predictions."""

import csv

import numpy as np
import pytest

import meshmae_jax
from geometry_helpers import make_sphere
from helpers import EQUAL_PATCHES, enable_optimizations, preprocess, run_command, train
from meshmae_jax import cli
from meshmae_preprocess import Mesh
from meshmae_preprocess import cli as preprocess_cli
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.topology import remove_unreferenced_vertices
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.io.write import encode_mesh, encode_vtp


def write_scan(path, seed, with_charge=True):
    rng, (vertices, faces) = np.random.default_rng(seed), make_sphere(3)
    mesh = remove_unreferenced_vertices(Mesh(vertices * (1 + seed / 100), faces[vertices[faces, 2].min(axis=1) > -0.3]))
    charge = mesh.vertices @ mesh.vertices[rng.integers(len(mesh.vertices))] / (1 + seed / 100) ** 2
    arrays = {"site": (charge > 0.92).astype(np.int32), "charge": np.exp(8 * charge).astype(np.float32)}
    arrays = arrays if with_charge else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    is_vtp = path.suffix == ".vtp"
    path.write_bytes(encode_vtp(mesh, {}, arrays, "RAS") if is_vtp else encode_mesh(mesh, ".ply", vertex_arrays=arrays))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scans")
    for seed in range(28):
        write_scan(directory / f"meshes/{'train' if seed < 25 else 'test'}/{seed}.{'vtp' if seed % 2 else 'ply'}", seed)
    flags = "--variants=2", "--label-source=site", "--attributes=charge", *EQUAL_PATCHES
    preprocess("patches", directory / "meshes", directory / "dataset", *flags)
    return directory


@pytest.fixture(scope="module")
def result(directory, pretrained):
    fields = {"data__inputs": "charge", "init__checkpoint": pretrained, "optimizer__learning_rate": 0.01}
    with enable_optimizations():
        return train(
            "segment",
            directory / "dataset",
            directory / "run",
            epochs=20,
            batch_size=4,
            optimizer__name="adamw",
            **fields,
        )


def test_pretrained_encoder_learns_rare_label_from_input(directory, result):
    assert result["test_mean_class_accuracy"] > 0.9
    assert (result["train_meshes"], result["calibration_meshes"]) == (25, 2)
    spec = meshmae_jax.load(directory / "run").spec
    assert spec.class_weights[1] > 3 and spec.refinement_strength == result["refinement_strength"]


def test_predict_returns_users_forms_and_labels_that_were_evaluated(directory, result, tmp_path):
    assert not run_command(
        cli.main, "predict", directory / "run", directory / "meshes/test", "--out", tmp_path, "--probabilities"
    )
    assert sorted(path.name for path in tmp_path.glob("*.vtp")) == ["25.vtp", "27.vtp"]
    matches = []
    for path in (directory / "meshes/test").iterdir():
        source, output = read_mesh_file(path), read_mesh_file(tmp_path / path.name)
        sites, labels = source.attributes["site"].values, np.loadtxt(tmp_path / f"{path.stem}.seg", int)
        matches.append(labels == np.median(sites[source.mesh.faces], axis=1))
        assert output.space == source.space
        np.testing.assert_array_equal(output.attributes["prediction"].values, labels)
        np.testing.assert_array_equal(output.attributes["charge"].values, source.attributes["charge"].values)
        assert np.mean(np.loadtxt(tmp_path / f"{path.stem}.vertices.seg", int) == sites) > 0.95
        for name, count in (("probabilities", len(labels)), ("vertices.probabilities", len(sites))):
            np.testing.assert_allclose(
                np.load(tmp_path / f"{path.stem}.{name}.npy").sum(axis=1), [1] * count, atol=1e-4
            )
    assert np.concatenate(matches).mean() == pytest.approx(result["test_accuracy"], abs=1e-3)

    assert not run_command(cli.main, "predict", directory / "run", directory / "meshes/train/0.ply", "--out", tmp_path)
    confidences = [
        float(row["confidence"]) for row in csv.DictReader((tmp_path / "confidence.csv").read_text().splitlines())
    ]
    assert len(confidences) == 4 and confidences == sorted(confidences)


def test_missing_or_leaking_attribute_is_named(directory, result, tmp_path):
    write_scan(tmp_path / "plain.ply", 0, with_charge=False)
    with pytest.raises(InputError, match="no numeric attribute 'charge'"):
        meshmae_jax.load(directory / "run").predict([tmp_path / "plain.ply"])
    with pytest.raises(InputError, match=r"data\.inputs has 'colors', and .* stores charge"):
        train("segment", directory / "dataset", tmp_path / "run", data__inputs="colors")
    arguments = "patches", directory / "meshes", tmp_path / "dataset", "--label-source=site", "--attributes=site"
    assert "both an attribute and the labels" in run_command(preprocess_cli.main, *arguments)
