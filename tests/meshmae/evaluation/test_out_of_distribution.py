import jax
import numpy as np

from meshmae_jax.data.packing import Layout, pack
from meshmae_jax.tasks.pretrain import Pretrain
from model_helpers import make_small_spec, make_torus_example


def test_compared_embedding_depends_on_the_first_block_and_not_on_later_ones():
    task, rng = Pretrain(make_small_spec()), np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(np.float32), task.get_param_shapes())
    batch, embed = pack([[make_torus_example()]], Layout(1, 48, 1), task.spec), jax.jit(task.compute_mean_embeddings)
    expected, blocks = embed(params, batch), params["encoder"]["transformer"]
    for name, is_used in (("block_1", False), ("block_0", True)):
        blocks[name] = jax.tree.map(np.negative, blocks[name])
        assert np.array_equal(embed(params, batch), expected) != is_used
