import itertools

import jax
import numpy as np
import pytest

from helpers import DATA
from meshmae_jax.architecture import SpiralArchitecture
from meshmae_jax.models.spiral_networks import Autoencoder
from meshmae_jax.spec import Spec
from meshmae_preprocess.hierarchy import Pooling
from meshmae_preprocess.template import Template
from model_helpers import sample_normal

COMA_LEVEL_SIZES = (5023, 1256, 314, 79, 20)


def make_coma_sized_template():
    poolings = [
        Pooling(np.arange(coarse), np.arange(3 * fine).reshape(-1, 3) % coarse, np.ones((fine, 3), np.float32))
        for fine, coarse in itertools.pairwise(COMA_LEVEL_SIZES)
    ]
    spirals = [(np.arange(size)[:, None] + np.arange(min(size, 312))) % size for size in COMA_LEVEL_SIZES[:-1]]
    vertices, faces = np.zeros((COMA_LEVEL_SIZES[0], 3)), np.zeros((1, 3), np.int32)
    return Template(vertices, faces, np.zeros(1, np.int32), tuple(spirals), tuple(poolings))


@pytest.mark.parametrize(
    ("variant", "kernel_size", "expected_count"),
    [
        ("static", 4, 92_499),
        ("II", 4, 108_423),
        ("III", 4, 121_197),
        ("IV", 4, 162_647 + 151),
        ("static", 9, 154_899),
        ("II", 9, 174_753),
    ],
)
def test_autoencoder_has_parameter_count_of_reference(variant, kernel_size, expected_count):
    model = SpiralArchitecture("32,32,32,64", 16, variant, kernel_size, pooled_lengths="1,1,312,78")
    network = Autoencoder(Spec("autoencode", model, arrays={"template": make_coma_sized_template().to_arrays()}))
    shapes = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, COMA_LEVEL_SIZES[0], 3), np.float32))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])) == expected_count


def test_default_autoencoder_grows_only_linearly_with_distant_input():
    template_arrays = dict(np.load(DATA / "format_2/dataset/template.npz"))
    network = Autoencoder(Spec("autoencode", SpiralArchitecture(kernel_size=3), arrays={"template": template_arrays}))
    scales = np.float32([1e4, 1e6])[:, None, None]
    positions = scales * sample_normal(0, 1, len(template_arrays["vertices"]), 3)
    outputs, _ = jax.jit(network.init_with_output)(jax.random.key(0), positions)
    gains = np.abs(outputs / scales).max(axis=(1, 2))
    assert gains[1] == pytest.approx(gains[0], rel=0.5) and gains.max() < 1e4
