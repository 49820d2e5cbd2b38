"""A linear shape model of meshes that share a template's topology. With few meshes it is the better model.

python -m meshmae_jax.main --config pca --workdir runs/pca --config.data.dir=DATASET
"""

from ml_collections import ConfigDict

from meshmae_jax.configs.common import make_run_config
from meshmae_preprocess.errors import InputError


def get_config(size: str | None = None) -> ConfigDict:
    if size is not None:
        raise InputError(f"pca has no size {size!r}; model.latent sets the number of components")
    return make_run_config("pca", {int: ("latent",)})
