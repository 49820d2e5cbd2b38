import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from helpers import GOLDEN
from meshmae_jax.architecture import Architecture
from meshmae_jax.data.augmentation import Augmentation
from meshmae_jax.data.inputs import make_example_keys
from meshmae_jax.data.packing import Layout, pack
from meshmae_jax.inference.torch_import import convert_reference_names
from meshmae_jax.models.transformer import ComputeConfig
from meshmae_jax.spec import Spec
from meshmae_jax.tasks.pretrain import Pretrain
from meshmae_jax.training.runtime import choose_compute
from model_helpers import BLOB_PATCHES, TORUS_PATCHES, make_small_spec, make_torus_example, read_blob_example

KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def use_full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def sample_params(task):
    """Stands in for `init_params`, which takes seconds to compile."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.2, leaf.shape).astype(np.float32), task.get_param_shapes())


@pytest.mark.parametrize(("pad_to", "name"), [(0, "tokens_unpadded"), (256, "tokens_padded")])
def test_encoder_matches_golden_tokens(pad_to, name):
    spec = Spec("pretrain", Architecture(32, 2, 4, features="raw", frame="reference", locality=0.0, pad_to=pad_to))
    params = convert_reference_names(dict(np.load(GOLDEN / "encoder_state.npz")))
    tokens = jax.jit(Pretrain(spec).compute_tokens)(params, pack([[read_blob_example()]], Layout(1, 264, 1), spec))
    np.testing.assert_allclose(tokens[0, :BLOB_PATCHES], np.load(GOLDEN / "meshmae_expected.npz")[name], atol=5e-5)


@pytest.mark.parametrize(
    "model_fields",
    [
        {},
        {"position": "learned", "face_order": "random", "frame": "principal"},
        {"position": "face_max", "pooling": "mean", "window": 8},
        {"position": "flattened", "face_order": "rotate_left", "decoder_attention": "self", "falloff": "linear"},
    ],
    ids=str,
)
def test_outputs_of_mesh_do_not_depend_on_packing(model_fields):
    spec, blob, torus = make_small_spec(0.7, depth=1, **model_fields), read_blob_example(), make_torus_example()
    task = Pretrain(spec, augmentation=Augmentation(0.1, 0.1, "any"))
    params, layout = sample_params(task), Layout(2, 144, 3)

    @jax.jit
    def compute_outputs(params, batch):
        losses = task.compute_losses(params, batch, make_example_keys(KEY, batch))["loss"]
        return task.compute_tokens(params, batch), task.compute_embeddings(params, batch), losses

    tokens, embeddings, losses = compute_outputs(params, pack([[torus], [torus, blob]], layout, spec))
    if not model_fields:  # another layout takes another compilation
        layout = Layout(1, BLOB_PATCHES, 1)
    expected = compute_outputs(params, pack([[blob]], layout, spec))
    np.testing.assert_allclose(
        tokens[1, TORUS_PATCHES : TORUS_PATCHES + BLOB_PATCHES], expected[0][0, :BLOB_PATCHES], atol=1e-4
    )
    np.testing.assert_allclose(embeddings[1, 1], expected[1][0, 0], atol=1e-4)
    np.testing.assert_allclose(losses[1, 1], expected[2][0, 0], rtol=1e-4)


@pytest.mark.parametrize("falloff", ["quadratic", "linear"])  # on a GPU, the first selects cuDNN's attention
def test_gradient_in_bfloat16_with_remat_matches_float32(falloff):
    spec, blob = make_small_spec(depth=1, falloff=falloff), read_blob_example()
    batch = pack([[make_torus_example(), blob], [blob]], Layout(2, 144, 2), spec)
    params = sample_params(Pretrain(spec))

    def compute_gradient(compute):
        def compute_loss(params, batch):
            return Pretrain(spec, compute).compute_losses(params, batch, make_example_keys(KEY, batch))["loss"].sum()

        return jax.jit(lambda *arguments: ravel_pytree(jax.grad(compute_loss)(*arguments))[0])(params, batch)

    expected = compute_gradient(ComputeConfig())
    with jax.default_matmul_precision(None):
        actual = compute_gradient(choose_compute("bfloat16", "auto", True, spec.model))
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_reconstruction_depends_only_on_features_of_visible_patches():
    task, keys = Pretrain(make_small_spec()), KEY[None, None]
    inputs = jax.jit(task.inputs)(pack([[read_blob_example()]], Layout(1, BLOB_PATCHES, 1), task.spec))
    params, reconstruct = sample_params(task), jax.jit(task.reconstruct)
    original, masked_inputs = reconstruct(params, inputs, keys)
    is_masked = np.isin(np.arange(BLOB_PATCHES), masked_inputs.patch_index[0])[None, :, None, None]

    after_masked_change, _ = reconstruct(params, inputs._replace(features=inputs.features + is_masked), keys)
    after_visible_change, _ = reconstruct(params, inputs._replace(features=inputs.features + ~is_masked), keys)
    np.testing.assert_array_equal(after_masked_change.features, original.features)
    assert not np.allclose(after_visible_change.features, original.features)
