"""Numbers for each mesh from columns of a table, or for each vertex from a stored attribute.

python -m meshmae_jax.main --config regress:tiny --workdir runs/regress --config.data.dir=MESHES \\
    --config.data.table=results.csv --config.data.target=mass,stress
"""

from ml_collections import ConfigDict

from meshmae_jax.configs.common import make_training_config


def get_config(size: str | None = None) -> ConfigDict:
    config = make_training_config("regress", size, epochs=20, steps=300, batch_size=16)
    config.optimizer.update({"name": "muon", "base_rate": 2e-3})
    config.default_first_layer_share = 0.075
    config.augment.update({"scale": 0.0, "deformation": 0.0})  # either would change a physical target
    return config
