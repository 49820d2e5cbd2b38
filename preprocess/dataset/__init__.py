"""From a directory of mesh files to TFDS shards, and back to records."""
