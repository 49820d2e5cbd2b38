"""ModelNet10: `classify`, for half its default length.

python -m meshmae_jax.main --config modelnet10:tiny --workdir runs/modelnet10 --config.data.dir=DATASET \\
    --config.init.checkpoint=runs/pretrain

docs/accuracy.md has the scores and the data.
"""

from ml_collections import ConfigDict

from meshmae_jax.configs import classify


def get_config(size: str | None = None) -> ConfigDict:
    config = classify.get_config(size)
    config.epochs = 15
    return config
