"""Masked autoencoding on unlabelled meshes.

python -m meshmae_jax.main --config pretrain:tiny --workdir runs/pretrain --config.data.dir=DATASET

On a subset of ModelNet10: a test loss of 0.128, against 0.244 for the mean patch.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from meshmae_jax.configs.common import MAX_PROBED_MESHES, make_training_config


def get_config(size: str | None = None) -> ConfigDict:
    config = make_training_config("pretrain", size, epochs=50, steps=1500)
    config.optimizer.update({"name": "muon", "base_rate": 3e-3})
    config.mask_ratio = placeholder(float)
    config.loss = ConfigDict({"feature_weight": 1.0, "chamfer_weight": 0.5, "scaled_targets": False})
    config.loss.predicted_fraction = placeholder(float)
    config.loss.update({"agreement_weight": 0.0, "temperature": 0.2})
    config.loss.update({"teacher": "", "shape_teacher_weight": 1.0, "patch_teacher_weight": 0.5})
    config.whiten = False
    config.probes = ConfigDict({"dir": "", "max_meshes": MAX_PROBED_MESHES})
    return config
