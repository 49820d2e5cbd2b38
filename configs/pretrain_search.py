"""An encoder for search: masked autoencoding, and agreement between two variants of a shape, in any orientation.

python -m meshmae_jax.main --config pretrain_search:tiny --workdir runs/search --config.data.dir=DATASET

Its retrieval scores have not been measured. `pretrain_builtin` adds distillation from renderings.
"""

from ml_collections import ConfigDict

from meshmae_jax.configs import pretrain


def get_config(size: str | None = None) -> ConfigDict:
    config = pretrain.get_config(size)
    config.update({"mask_ratio": 0.7, "whiten": True})
    config.model.update({"frame": "principal", "pooling": "mean"})
    config.loss.update({"agreement_weight": 0.5, "predicted_fraction": 0.15})
    return config
