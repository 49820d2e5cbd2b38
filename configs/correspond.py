"""The template's vertex for each vertex, beside two controls: static spirals, and an input without geometry.

python -m meshmae_jax.main --config correspond --workdir runs/correspond --config.data.dir=DATASET

docs/results.md has the scores.
"""

from ml_collections import ConfigDict

from meshmae_jax.configs.common import make_spiral_config


def get_config() -> ConfigDict:
    config = make_spiral_config("correspond", epochs=1, steps=4000)
    config.batch_size = 1
    config.optimizer.base_rate = 1e-2
    config.loss = ConfigDict({"dropout": 0.5, "vertices": 1024})
    config.controls = True
    return config
