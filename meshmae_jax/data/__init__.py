"""From shards to packed batches, and from those to the inputs of a model."""
