"""SHREC11: the defaults of `classify`.

python -m meshmae_jax.main --config shrec11:tiny --workdir runs/shrec11 --config.data.dir=DATASET

docs/accuracy.md has the scores and the data.
"""

from ml_collections import ConfigDict

from meshmae_jax.configs import classify


def get_config(size: str | None = None) -> ConfigDict:
    return classify.get_config(size)
