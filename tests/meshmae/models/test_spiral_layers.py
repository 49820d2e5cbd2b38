import jax
import numpy as np
import pytest

from helpers import GOLDEN
from meshmae_jax.models.spiral_layers import AdaptiveSpiralConv, SpiralConv
from meshmae_preprocess.errors import InputError

GOLDEN_ARRAYS = dict(np.load(GOLDEN / "adaptive_spiral_expected.npz"))
SPIRALS, INPUT = GOLDEN_ARRAYS["spirals"], GOLDEN_ARRAYS["x"]


@pytest.fixture(autouse=True)
def use_full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def make_golden_layer(**fields):
    layer = AdaptiveSpiralConv(6, SPIRALS, int(GOLDEN_ARRAYS["kernel_size"]), **fields)
    arrays = GOLDEN_ARRAYS | {"kernel": GOLDEN_ARRAYS["conv_w"], "bias": GOLDEN_ARRAYS["conv_b"]}
    names = jax.eval_shape(layer.init, jax.random.key(0), INPUT)["params"]
    return layer, jax.device_put({"params": {name: arrays[name] for name in names}})


@pytest.mark.parametrize("min_dense_ratio", [0, 2], ids=["dense", "sparse"])
def test_adaptive_layer_matches_golden_values(min_dense_ratio, monkeypatch):
    monkeypatch.setattr("meshmae_jax.ops.spiral.MIN_DENSE_RATIO", min_dense_ratio)
    layer, variables = make_golden_layer()
    y, state = jax.jit(lambda x: layer.apply(variables, x, mutable="intermediates"))(INPUT)
    gradient = jax.jit(jax.grad(lambda x: (layer.apply(variables, x) ** 2).sum()))(INPUT)
    np.testing.assert_allclose(y, GOLDEN_ARRAYS["y"], atol=3e-5)
    np.testing.assert_allclose(state["intermediates"]["length"][0], GOLDEN_ARRAYS["length"], atol=3e-5)
    np.testing.assert_allclose(gradient, GOLDEN_ARRAYS["dx"], atol=1e-3)


@pytest.mark.parametrize(("gate_limit", "expected_growth"), [(0.0, 100), (100.0, 10)])
def test_gate_limit_makes_growth_linear_and_keeps_ordinary_outputs(gate_limit, expected_growth):
    layer, variables = make_golden_layer(gate_limit=gate_limit)
    apply_layer = jax.jit(layer.apply)
    growth = np.linalg.norm(apply_layer(variables, 1e6 * INPUT)) / np.linalg.norm(apply_layer(variables, 1e5 * INPUT))
    assert growth == pytest.approx(expected_growth, rel=0.01)
    error = np.linalg.norm(apply_layer(variables, INPUT) - GOLDEN_ARRAYS["y"])
    assert error < 0.01 * np.linalg.norm(GOLDEN_ARRAYS["y"])


@pytest.mark.parametrize(
    ("x", "dilation", "message"), [(INPUT[:, 1:], 1, "the layer takes .* vertices"), (INPUT, 100, "dilation=100")]
)
def test_layer_rejects_wrong_vertex_count_and_short_spirals(x, dilation, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(SpiralConv(6, SPIRALS, dilation=dilation).init, jax.random.key(0), x)
