"""A shape model of meshes that share a template's topology. The sizes are :small, :base, :large and :huge.

python -m meshmae_jax.main --config autoencode --workdir runs/shapes --config.data.dir=DATASET

docs/results.md has the scores.
"""

from ml_collections import ConfigDict

from meshmae_jax.configs.common import get_size_fields, make_spiral_config

# The paper's models for Dynamic FAUST and for CoMA, its large one, and that one's "v2".
SIZES = {
    "small": ("16,16,16,32", 8),
    "base": ("32,32,32,64", 16),
    "large": ("16,32,64,128", 32),
    "huge": ("32,64,128,256", 32),
}


def get_config(size: str | None = None) -> ConfigDict:
    config = make_spiral_config("autoencode", epochs=50, steps=2000)
    config.optimizer.update({"name": "muon", "base_rate": 1e-2})
    config.model.update(get_size_fields(size, SIZES, ("channels", "latent")))
    return config
