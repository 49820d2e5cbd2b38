"""ModelNet10 with a tenth of its labels: `classify`, for a third of its default length.

python -m meshmae_jax.main --config modelnet10_few:tiny --workdir runs/modelnet10_few --config.data.dir=DATASET \\
    --config.init.checkpoint=runs/pretrain

docs/accuracy.md has the scores and the data.
"""

from ml_collections import ConfigDict

from meshmae_jax.configs import classify


def get_config(size: str | None = None) -> ConfigDict:
    config = classify.get_config(size)
    config.data.train_share = 0.1
    config.epochs = 40
    return config
