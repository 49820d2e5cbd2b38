"""The recipe of `builtin:tiny`: `pretrain_search`, with distillation from renderings.

benchmarks/train_builtin.py runs it, after it has made `data.dir` and `loss.teacher`. docs/builtin.md has the scores.
"""

from ml_collections import ConfigDict

from meshmae_jax.configs import pretrain_search


def get_config(size: str | None = None) -> ConfigDict:
    config = pretrain_search.get_config(size)
    config.update({"epochs": 150, "batch_size": 128, "mask_ratio": 0.5})
    config.loss.update({"shape_teacher_weight": 4.0, "patch_teacher_weight": 2.0})
    return config
