import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from meshmae_jax.training import optimizer as optimizer_module
from meshmae_jax.training.muon import choose_block_size, count_muon_flops, make_muon, orthogonalize
from meshmae_jax.training.optimizer import (
    OptimizerConfig,
    assign_optimizers,
    make_optimizer,
    make_schedule,
    scale_by_depth,
)

CONFIG, TOTAL_STEPS = OptimizerConfig("muon", learning_rate=0.1, weight_decay=0.5, warmup=0.2), 10
LEARNING_RATES = [0.05, 0.075, 0.1]  # of the first steps
MUON_SHAPES = {
    "encoder/transformer/block_0/mlp/fc1/kernel": (8, 32),
    "encoder/transformer/block_0/mlp/fc2/kernel": (32, 8),
    "encoder/transformer/block_1/proj/kernel": (8, 8),
    "decoder/level_0/kernel": (12, 5),
    "encoder/layer_2/kernel": (32, 8),
}
ADAM_SHAPES = {
    "encoder/patch/kernel": (6, 8),
    "encoder/position/mlp/fc1/kernel": (3, 8),
    "encoder/transformer/block_0/mlp/fc1/bias": (32,),
    "decoder/level_0/gate_w": (4, 4),
    "decoder/to_positions/kernel": (8, 3),
    "head/kernel": (8, 2),
    "head/layer_0/kernel": (2, 4, 4),
}


def make_random_tree(seed):
    rng = np.random.default_rng(seed)
    arrays = {name: rng.normal(size=shape).astype(np.float32) for name, shape in (MUON_SHAPES | ADAM_SHAPES).items()}
    return unflatten_dict(arrays, sep="/")


def run_steps(optimizer, params, state, seeds):
    @jax.jit
    def run_step(params, state, gradients):
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    for seed in seeds:
        params, state = run_step(params, state, make_random_tree(seed))
    return params, state


def orthogonalize_by_svd(matrix):
    """The iteration maps each singular value by a quintic polynomial, and keeps the singular vectors."""
    left, values, right = np.linalg.svd(np.float64(matrix) / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values) @ right


def compute_muon_directions(gradients):
    momentum = 0
    for step, gradient in enumerate(gradients, 1):
        momentum = 0.95 * momentum + 0.05 * gradient
        lookahead = 0.95 * momentum / (1 - 0.95 ** (step + 1)) + 0.05 * gradient / (1 - 0.95**step)
        yield 0.2 * np.sqrt(max(gradient.shape)) * orthogonalize_by_svd(lookahead)


def compute_adam_directions(gradients):
    mean = mean_square = 0
    for step, gradient in enumerate(gradients, 1):
        mean, mean_square = 0.9 * mean + 0.1 * gradient, 0.95 * mean_square + 0.05 * gradient**2
        yield mean / (1 - 0.9**step) / (np.sqrt(mean_square / (1 - 0.95**step)) + 1e-8)


def test_muon_optimizer_matches_numpy_reference():
    optimizer, params, seeds = make_optimizer(CONFIG, TOTAL_STEPS), make_random_tree(0), [1, 2, 3]
    actual, _ = run_steps(optimizer, params, optimizer.init(params), seeds)
    gradients = [flatten_dict(make_random_tree(seed), sep="/") for seed in seeds]
    for name, expected in flatten_dict(params, sep="/").items():
        compute_directions = compute_muon_directions if name in MUON_SHAPES else compute_adam_directions
        weight_decay = CONFIG.weight_decay if name.endswith("kernel") else 0
        for rate, direction in zip(LEARNING_RATES, compute_directions([tree[name] for tree in gradients]), strict=True):
            expected = expected - rate * (direction + weight_decay * expected)
        np.testing.assert_allclose(flatten_dict(actual, sep="/")[name], expected, atol=2e-5, err_msg=name)


def test_muon_optimizer_resumes_from_state_of_optax_muon(monkeypatch):
    """Checkpoints before format 4 contain the leaves of `optax.contrib.muon`."""
    optimizer, params = make_optimizer(CONFIG, TOTAL_STEPS), make_random_tree(0)
    monkeypatch.setattr(
        optimizer_module,
        "make_muon",
        lambda schedule, decay, *_: optax.contrib.muon(schedule, weight_decay=decay, consistent_rms=0.2),
    )
    reference = make_optimizer(CONFIG, TOTAL_STEPS)
    with jax.default_matmul_precision("highest"):
        params, stored_state = run_steps(reference, params, reference.init(params), [1, 2])
        expected, _ = run_steps(reference, params, stored_state, [3, 4])
    leaves, structure = jax.tree.flatten(optimizer.init(params))
    stored_leaves = jax.tree.leaves(stored_state)
    assert [(leaf.shape, leaf.dtype) for leaf in leaves] == [(leaf.shape, leaf.dtype) for leaf in stored_leaves]
    actual, _ = run_steps(optimizer, params, jax.tree.unflatten(structure, stored_leaves), [3, 4])
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=2e-5), actual, expected)


def test_assign_optimizers_gives_muon_only_hidden_matrices():
    labels = flatten_dict(assign_optimizers(make_random_tree(0)), sep="/")
    assert labels == dict.fromkeys(MUON_SHAPES, "muon") | dict.fromkeys(ADAM_SHAPES, "adam")


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 0.01), (jnp.bfloat16, 0.3)])
def test_orthogonalize_is_stable_for_ill_conditioned_matrices(dtype, tolerance):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=(64, 256)), full_matrices=False)
    spectra = [np.geomspace(1, 1e-8, 64), 1 / np.arange(1, 65), np.arange(64) < 1, np.arange(64) < 8]
    stack = np.array([(left * spectrum) @ right for spectrum in spectra] + [np.zeros((64, 256))], np.float32)
    *results, zero_result = np.float32(jax.jit(orthogonalize, static_argnums=1)(stack, dtype))
    errors = [np.linalg.norm(result - orthogonalize_by_svd(stack[index]), 2) for index, result in enumerate(results)]
    assert max(errors) < tolerance and not zero_result.any()


@pytest.mark.parametrize(("has_hardware", "expected"), [(True, True), (False, False)])
def test_make_optimizer_iterates_in_bfloat16_only_with_hardware_support(monkeypatch, has_hardware, expected):
    monkeypatch.setattr(optimizer_module, "has_fast_bfloat16", lambda: has_hardware)
    optimizer, params = make_optimizer(CONFIG, TOTAL_STEPS, jnp.bfloat16), make_random_tree(0)
    program = jax.jit(optimizer.update).lower(params, jax.eval_shape(optimizer.init, params), params).as_text()
    assert ("bf16" in program) == expected


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_count_muon_flops_matches_cost_analysis(dtype):
    shapes = {"a": (768, 3072), "b": (3072, 768), "c": (512, 512)}
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    muon = make_muon(lambda _: 0.1, 0.0, dtype)
    state = jax.eval_shape(muon.init, params)
    cost = jax.jit(muon.update).trace(params, state, params).lower(lowering_platforms=("cpu",)).cost_analysis()
    assert count_muon_flops(state) == pytest.approx(cost["flops"], rel=0.01)
    assert count_muon_flops(jax.eval_shape(optax.adamw(0.1).init, params)) == 0


def test_schedule_warms_up_then_decays_to_zero():
    rates = make_schedule(CONFIG, TOTAL_STEPS)(np.array([0, 1, 2, 6, 10]))
    np.testing.assert_allclose(rates, [*LEARNING_RATES, 0.05, 0], atol=1e-7)


def test_scale_by_depth_is_geometric_from_embeddings_to_last_block():
    expected = {
        "encoder/patch/kernel": 0.25,
        "encoder/position/table": 0.25,
        "encoder/transformer/block_0/qkv/kernel": 0.5,
        "encoder/transformer/block_1/qkv/kernel": 1.0,
        "head/patch/kernel": 1.0,
    }
    ones = unflatten_dict(dict.fromkeys(expected, jnp.ones(())), sep="/")
    updates, _ = scale_by_depth(0.25, 2).update(ones, optax.EmptyState())
    assert flatten_dict(updates, sep="/") == expected


def test_muon_orthogonalizes_each_block_of_short_axis():
    gradients = {"tall": np.random.default_rng(0).normal(size=(32, 8)).astype(np.float32)}
    muon = make_muon(lambda _: 1.0, 0.0, jnp.float32, block_size=5)
    updates, _ = jax.jit(muon.update)(gradients, muon.init(gradients), gradients)
    expected = np.hstack([orthogonalize_by_svd(block) for block in np.split(gradients["tall"], 2, axis=1)])
    np.testing.assert_allclose(updates["tall"], -0.2 * np.sqrt(32) * expected, atol=2e-3)


def test_block_size_grows_with_work_of_step():
    assert [choose_block_size(768, 12, flops) for flops in (1e9, 1e12, 1e13)] == [96, 192, 0]
