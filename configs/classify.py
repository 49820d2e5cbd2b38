"""One class for each mesh, from scratch or from `init.checkpoint`.

python -m meshmae_jax.main --config classify:tiny --workdir runs/classify --config.data.dir=DATASET
"""

from ml_collections import ConfigDict

from meshmae_jax.configs.common import make_training_config


def get_config(size: str | None = None) -> ConfigDict:
    config = make_training_config("classify", size, epochs=30, steps=800, batch_size=16)
    config.optimizer.update({"name": "muon", "base_rate": 2e-3})
    config.default_first_layer_share = 0.075
    config.loss = ConfigDict({"label_smoothing": 0.1})
    config.balance = True
    return config
