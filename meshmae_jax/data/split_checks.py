"""Finds what would make a held-out split's metrics misleading: copies of training shapes, and unseen classes."""

import numpy as np

from meshmae_jax.data.source import ShapeIndex
from meshmae_jax.data.splits import Splits
from meshmae_preprocess.errors import InputError, format_count, logger
from meshmae_preprocess.geometry.mesh import Attribute, Indices, Level

MAX_LISTED_CLASSES = 8


def remove_training_copies(shapes: ShapeIndex, splits: Splits) -> tuple[Splits, dict[str, int]]:
    """Returns the splits without held-out shapes that have a training shape's geometry, and how many each lost."""
    splits, copy_counts = dict(splits), {}
    for name in ("validation", "test"):
        is_copy = np.isin(shapes.content_ids[splits[name]], shapes.content_ids[splits["train"]])
        if is_copy.any():
            copy_counts[name] = int(is_copy.sum())
            logger.warning(
                f"the {name} split has {format_count(copy_counts[name], 'copy', 'copies')} of training meshes, such as "
                f"{shapes.files[splits[name][is_copy][0]]}; the metrics exclude copies"
            )
            splits[name] = splits[name][~is_copy]
    return splits, copy_counts


def check_held_out_classes(
    shapes: ShapeIndex, targets: Attribute, train_shapes: Indices, held_out: Splits, is_strict: bool
) -> None:
    """Reports classes that training never sees. If `is_strict`, rejects face labels that are numbered differently."""

    def list_classes(indices: Indices) -> set[int]:
        if targets.level == Level.MESH:
            return set(targets.values[indices].tolist())
        return {value for shape in indices for value in shapes.face_classes[shape]}

    train_classes = list_classes(train_shapes)
    for name, indices in held_out.items():
        classes = list_classes(indices)
        if not (unseen := sorted(classes - train_classes)):
            continue
        listed = ", ".join(
            targets.names[value] if targets.names else str(value) for value in unseen[:MAX_LISTED_CLASSES]
        )
        message = f"the {name} split has {format_count(len(unseen), 'label')} that no training mesh has ({listed})"
        is_shifted = any({value + shift for value in classes} == train_classes for shift in (-1, 1))
        if is_strict and is_shifted and targets.level == Level.FACE:
            raise InputError(
                f"{message}: its labels run from {min(classes)} to {max(classes)}, and the training labels from "
                f"{min(train_classes)} to {max(train_classes)}; number both from the same start or, if the classes "
                "really differ, add a training mesh that has them"
            )
        logger.warning(f"{message}; the model cannot predict such a label, and the metrics count it as an error")
