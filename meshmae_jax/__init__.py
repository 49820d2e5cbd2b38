"""Learning from triangle meshes in JAX: MeshMAE for raw meshes, and spiral networks for registered ones."""

import os
from typing import Any

__version__ = "0.4.0"


def load(workdir: str | os.PathLike[str], layer: int | None = None) -> Any:
    """Loads a trained model.

    Args:
        workdir: A run's workdir, for its latest checkpoint; one step's directory in its `checkpoints`; a file from
            `meshmae export`; or `builtin:tiny`.
        layer: Ends the encoder after this block, counted from 1. Such a model embeds, and does not predict.

    Returns:
        An `inference.predictor.Predictor`, with `embed` and `predict`. A model on patches also has `embed_faces`,
        and a shape model `decode`, `interpolate` and `sample`.

    Raises:
        ValueError: If `workdir` has no readable checkpoint, or its encoder has no such `layer`.
    """
    from meshmae_jax.inference.loading import load_model  # here, so that `--help` does not wait for JAX

    model = load_model(workdir)
    return model if layer is None else model.truncate_encoder(layer)


def load_batches(
    dataset: str | os.PathLike[str], model: Any, split: str = "train", batch_size: int = 32, seed: int = 0
) -> Any:
    """Opens a dataset for your own probe or training loop.

    Args:
        dataset: A directory that `meshmae-preprocess` wrote, or several joined by commas.
        model: The result of `load`, whose encoder will receive the batches.
        split: `train`, `validation` or `test`.
        batch_size: The most meshes in a batch, over all hosts.
        seed: Determines the order and the variants.

    Returns:
        An iterable `inference.datasets.DatasetBatches`.

    Raises:
        ValueError: If the dataset does not suit the model, or has no such split.
    """
    from meshmae_jax.data.source import open_data_source
    from meshmae_jax.inference.datasets import DatasetBatches
    from meshmae_preprocess.buckets import prepare_buckets

    prepare_buckets([os.fspath(dataset)])
    return DatasetBatches(open_data_source(os.fspath(dataset)), model.task, split, batch_size, seed)
