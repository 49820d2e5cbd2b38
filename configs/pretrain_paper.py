"""The paper's pretraining recipe: raw features in the unit box, plain attention, and AdamW at 0.0001.

meshmae-preprocess patches MESHES DATASET --proxy-faces 500
python -m meshmae_jax.main --config pretrain_paper --workdir runs/paper --config.data.dir=DATASET
"""

from ml_collections import ConfigDict

from meshmae_jax.configs import pretrain


def get_config(size: str | None = None) -> ConfigDict:
    config = pretrain.get_config(size)
    config.update({"epochs": 100, "batch_size": 32, "mask_ratio": 0.5})
    config.loss.predicted_fraction = 1.0
    config.model.update({"features": "raw", "frame": "reference", "locality": 0.0, "decoder_attention": "self"})
    config.optimizer.update({"name": "adamw", "learning_rate": 1e-4, "warmup": 0.0})
    return config
