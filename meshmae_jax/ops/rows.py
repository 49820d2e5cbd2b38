"""The sharding of a batch's rows over the device mesh."""

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Shaped

DEVICE_AXES = ("data", "fsdp")
ROWS = PartitionSpec(DEVICE_AXES)  # shards the first axis over all devices


def shard_rows(values: Shaped[Array, "rows *rest"]) -> Shaped[Array, "rows *rest"]:
    """Constrains activations to be sharded by row, so that XLA gathers sharded parameters and never activations."""
    return values if jax.sharding.get_abstract_mesh().size <= 1 else jax.lax.with_sharding_constraint(values, ROWS)
