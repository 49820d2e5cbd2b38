"""One label for each face, from scratch or from `init.checkpoint`.

python -m meshmae_jax.main --config segment:tiny --workdir runs/segment --config.data.dir=DATASET
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from meshmae_jax.configs.common import make_training_config


def get_config(size: str | None = None) -> ConfigDict:
    config = make_training_config("segment", size, epochs=10, steps=800, batch_size=8)
    config.optimizer.update({"name": "muon", "base_rate": 2e-3})
    config.default_length.steps_per_class = 150
    config.augment = ConfigDict({"scale": 0.2, "deformation": placeholder(float), "rotation": placeholder(str)})
    config.loss = ConfigDict({"label_smoothing": 0.0})
    config.update({"mirror": True, "balance": True, "refine": True})
    return config
