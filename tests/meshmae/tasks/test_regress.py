import json

import numpy as np
import pytest

import meshmae_jax
from helpers import (
    EQUAL_PATCHES,
    SIZE_FROM_CHECKPOINT,
    compute_areas,
    enable_optimizations,
    preprocess,
    read_table_rows,
    run_command,
    train,
)
from meshmae_jax import cli
from meshmae_preprocess import Mesh, read_mesh
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.io.write import encode_mesh
from meshmae_preprocess.procedural import make_starfish

COATINGS = {"paint": 1.0, "=zinc": 7.0}


@pytest.fixture(scope="module")
def table(meshes, tmp_path_factory):
    """A coating's mass is the area times the depth and the density. It spans six orders of magnitude."""
    rng, lines = np.random.default_rng(0), ["Coatings;;;;", "Part;mass;offset;depth;coating"]
    for index, path in enumerate(sorted(path for path in meshes.rglob("*.*") if path.suffix != ".seg")):
        depth, coating = rng.uniform(1, 5), list(COATINGS)[index // 3 % 2]
        mass = compute_areas(read_mesh(path)).sum() * depth * COATINGS[coating]
        offset = "" if index % 5 == 1 else 3 * depth - 10
        lines.append(f"{path.stem.upper()};{mass};{offset};{depth};{coating}".replace(".", ","))
    path = tmp_path_factory.mktemp("table") / "parts.csv"
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def fields(table):
    return {"data.table": table, "data.target": "mass,offset", "data.inputs": "depth,coating", "reorient": False}


@pytest.fixture(scope="module")
def regression(dataset, fields, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("regression")
    return workdir, train("regress", dataset, workdir, epochs=4, **fields)


def test_regression_fits_a_power_law_of_size_and_columns_despite_missing_cells(regression):
    workdir, result = regression
    assert result["test_r2/mass"] > 0.99 and result["test_r2/offset"] > 0.99
    assert result["test_mae/offset"] < 0.1 * result["baseline_mae/offset"]
    low, high = result["test_mae_interval/mass"]
    assert low < result["test_mae/mass"] < high
    rows = [
        row for row in read_table_rows(workdir / "test_predictions.csv") if row["name"] == "offset" and row["target"]
    ]
    errors = [abs(float(row["target"]) - float(row["prediction"])) for row in rows]
    assert len(rows) < 8 and np.mean(errors) == pytest.approx(result["test_mae/offset"], rel=1e-4)
    assert (workdir / "test_predictions.png").exists()


def test_predict_equals_evaluation_and_flags_other_units(regression, meshes, table, tmp_path):
    workdir, path = regression[0], next(meshes.glob("table/test/*.ply"))
    assert "pass --table" in run_command(cli.main, "predict", workdir, path, "--out", tmp_path / "out")
    assert run_command(cli.main, "predict", workdir, path, "--table", table, "--out", tmp_path / "out") == 0
    [row] = read_table_rows(tmp_path / "out" / "predictions.csv")
    expected = next(row for row in read_table_rows(workdir / "test_predictions.csv") if row["file"].endswith(path.name))
    assert float(row["mass"]) == pytest.approx(float(expected["prediction"]), rel=1e-3)
    assert float(row["mass_lower"]) < float(row["mass"]) < float(row["mass_upper"])
    assert row["out_of_distribution"] == "false"

    model, mesh = meshmae_jax.load(workdir), read_mesh(path)
    copies = [Mesh(mesh.vertices * factor, mesh.faces) for factor in (1, 2, 1e9)]
    inputs = {"depth": [2, 2, 2], "coating": ["paint"] * 3}
    masses = np.array(model.predict(copies, inputs))[:, 0]
    assert masses[1] / masses[0] == pytest.approx(4, rel=0.05)
    assert model.flag_out_of_distribution(copies, inputs) == [False, False, True]
    with pytest.raises(InputError, match="mesh 0: its coating is 'gold'"):
        model.predict([mesh], {"depth": [2], "coating": ["gold"]})
    with pytest.raises(InputError, match="one value for each mesh"):
        model.predict([mesh], inputs)


def test_edited_table_does_not_resume(regression, dataset, fields, table, tmp_path):
    (tmp_path / "edited.csv").write_text(table.read_text().replace("paint", "wax"))
    with pytest.raises(InputError, match=r"data\.table had other values"):
        train("regress", dataset, regression[0], epochs=4, **fields | {"data.table": tmp_path / "edited.csv"})


def test_probe_regresses_a_numeric_column_and_cross_validates(dataset, pretrained, fields, tmp_path):
    fields = fields | SIZE_FROM_CHECKPOINT | {"data.target": "offset", "data.test": False}
    result = train("probe", dataset, tmp_path, init__checkpoint=pretrained, **fields)
    assert result["folds"] == 5 and result["validation_r2"] > 0.99 and result["validation_baseline_r2"] < 0
    assert len(read_table_rows(tmp_path / "validation_predictions.csv")) == result["train_meshes"]


def test_vertex_regression_returns_each_vertex(tmp_path):
    """The target is the distance from the centre, in the file's units."""
    rng = np.random.default_rng(0)
    for index in range(24):
        mesh = make_starfish(rng, 12)
        mesh = Mesh(mesh.vertices * rng.uniform(1, 2), mesh.faces)
        path = tmp_path / "raw" / ("train" if index > 2 else "test") / f"{index}.ply"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_mesh(mesh, ".ply", vertex_arrays={"reach": np.linalg.norm(mesh.vertices, axis=1)}))
    preprocess("patches", tmp_path / "raw", tmp_path / "data", "--attributes", "reach", "--variants", 2, *EQUAL_PATCHES)
    fields = {
        "epochs": 15,
        "batch_size": 4,
        "data__target": "reach",
        "reorient": False,
        "model__depth": 1,
        "optimizer__name": "adamw",
    }
    with enable_optimizations():
        result = train("regress", tmp_path / "data", tmp_path / "run", **fields)
    assert result["test_r2"] > 0.7 and result["test_mae"] < 0.5 * result["baseline_mae"]
    assert json.loads((tmp_path / "run" / "config.json").read_text())["task"] == "regress_vertices"

    path = tmp_path / "raw" / "test" / "0.ply"
    assert run_command(cli.main, "predict", tmp_path / "run", path, "--out", tmp_path / "out") == 0
    values, expected = np.load(tmp_path / "out" / "0.npy"), read_mesh_file(path).attributes["reach"].values
    assert np.abs(values - expected).mean() < 0.5 * np.abs(expected - np.median(expected)).mean()
    np.testing.assert_allclose(read_mesh_file(tmp_path / "out" / "0.ply").attributes["reach"].values, values, rtol=1e-6)
