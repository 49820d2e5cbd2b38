"""The weights that ship in the package."""

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import meshmae_jax
from meshmae_jax.config_loading import load_config
from meshmae_jax.config_resolution import resolve_config
from meshmae_jax.evaluation.shape_index import ShapeIndex
from meshmae_jax.training.exported import BUILTIN_DIRECTORY
from meshmae_preprocess import Mesh, read_mesh


def test_builtin_file_is_at_most_15_megabytes():
    assert (BUILTIN_DIRECTORY / "tiny.safetensors").stat().length <= 15e6


def test_builtin_encoder_finds_the_class_of_rotated_meshes(meshes):
    model = meshmae_jax.load("builtin:tiny")
    library = [sorted((directory / "train").glob("*.[op]??"))[0] for directory in sorted(meshes.iterdir())]
    queries = [read_mesh(next((path.parent.parent / "test").glob("*.[op]??"))) for path in library]
    rotations = Rotation.random(len(queries), 0).as_matrix()
    rotated = [Mesh(mesh.vertices @ matrix, mesh.faces) for mesh, matrix in zip(queries, rotations, strict=True)]
    neighbors, _ = ShapeIndex(model.embed(library)).find_neighbors(model.embed(rotated), 1)
    assert np.mean(neighbors[:, 0] == np.arange(len(library))) >= 0.75  # chance is 0.125


@pytest.mark.parametrize(("frame", "expected_share"), [("centred", 1.0), ("principal", 0.075)])
def test_fine_tuning_resets_last_blocks_and_adapts_to_a_new_frame(dataset, tmp_path, frame, expected_share):
    fields = f"data.dir={dataset}", "init.checkpoint=builtin:tiny", f"model.frame={frame}"
    run = resolve_config(load_config("classify", [f"--config.{field}" for field in fields]), tmp_path)
    blocks = run.pretrained_params["encoder"]["transformer"]
    layers = [(blocks[f"block_{index}"]["proj"], blocks[f"block_{index}"]["mlp"]["fc2"]) for index in range(6)]
    assert [any(leaf.any() for leaf in jax.tree.leaves(pair)) for pair in layers] == [True] * 4 + [False] * 2
    assert "the blocks after the first 4 are reset" in run.messages[-1]
    assert run.training.first_layer_multiplier == expected_share
