"""COSEG aliens: the defaults of `segment`.

python -m meshmae_jax.main --config coseg_aliens:tiny --workdir runs/coseg_aliens --config.data.dir=DATASET

docs/accuracy.md has the scores and the data.
"""

from ml_collections import ConfigDict

from meshmae_jax.configs import segment


def get_config(size: str | None = None) -> ConfigDict:
    return segment.get_config(size)
