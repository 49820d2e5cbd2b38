"""Human bodies: the defaults of `segment`.

python -m meshmae_jax.main --config human_body:tiny --workdir runs/human_body --config.data.dir=DATASET

docs/accuracy.md has the scores and the data.
"""

from ml_collections import ConfigDict

from meshmae_jax.configs import segment


def get_config(size: str | None = None) -> ConfigDict:
    return segment.get_config(size)
