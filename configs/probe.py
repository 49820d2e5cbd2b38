"""A linear classifier or regression on a frozen encoder. Without `init.checkpoint` the encoder is random, as a control.

    python -m meshmae_jax.main --config probe --workdir runs/probe --config.data.dir=DATASET \\
        --config.init.checkpoint=runs/pretrain

docs/accuracy.md has the scores.
"""

from ml_collections import ConfigDict

from meshmae_jax.configs.common import MAX_PROBED_MESHES, make_model_config


def get_config(size: str | None = None) -> ConfigDict:
    config = make_model_config("probe", size)
    config.balance = True
    config.probes = ConfigDict({"all_checkpoints": False, "all_layers": False, "max_meshes": MAX_PROBED_MESHES})
    config.few_shot = ConfigDict({"ways": "5", "shots": "", "episodes": 1000})
    return config
