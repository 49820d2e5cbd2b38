"""The fields that the tasks share. docs/configuration.md describes each."""

from collections.abc import Mapping, Sequence

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from meshmae_preprocess.errors import InputError

MAX_PROBED_MESHES = 2048
SIZE_FIELDS = ("width", "depth", "heads", "decoder_width", "decoder_depth", "decoder_heads")
SIZES = {"tiny": (192, 6, 3, 128, 2, 2), "small": (384, 12, 6, 256, 4, 8), "base": (768, 12, 12, 512, 6, 16)}
MESHMAE_FIELDS = {
    int: (*SIZE_FIELDS, "window", "face_layers"),
    str: ("position", "face_order", "features", "frame", "pooling", "falloff", "decoder_attention"),
    float: ("locality",),
}
SPIRAL_FIELDS = {
    int: ("latent", "kernel_size", "dilation"),
    str: ("channels", "variant", "activation", "weights", "pooled_lengths"),
    float: ("rank", "gate_limit"),
    bool: ("gate", "pooling", "constant_input"),
}


def get_size_fields(
    size: str | None, sizes: Mapping[str, Sequence[object]], fields: Sequence[str]
) -> dict[str, object]:
    if size is not None and size not in sizes:
        raise InputError(f"the size must be one of {', '.join(sizes)}, not {size!r}")
    return {} if size is None else dict(zip(fields, sizes[size], strict=True))


def make_model_config(task: str, size: str | None) -> ConfigDict:
    """Returns the fields of a task on patches that has no training loop. Without a size, the model is `base`."""
    config = make_run_config(task, MESHMAE_FIELDS)
    config.data.inputs = placeholder(str)
    config.model.update(get_size_fields(size, SIZES, SIZE_FIELDS))
    return config


def make_training_config(task: str, size: str | None, epochs: int, steps: int, batch_size: int = 32) -> ConfigDict:
    """Returns the config of a task on patches, with AdamW and the default augmentation.

    Args:
        task: The task's name.
        size: `tiny`, `small` or `base`; None takes the size of `init.checkpoint`, or else `base`.
        epochs: The least number of epochs in a run that does not set `epochs`.
        steps: The least number of steps in such a run.
        batch_size: The least batch size of a run that does not set `batch_size`, and the one that `base_rate` is for.
    """
    config = _add_training_fields(make_model_config(task, size), epochs, steps)
    config.augment = ConfigDict({"scale": 0.1, "deformation": 0.1, "rotation": placeholder(str)})
    del config.batch_size
    config.batch_size = placeholder(int)
    config.default_batch_size = batch_size
    config.optimizer.update({"first_layer_share": placeholder(float), "block_size": placeholder(int)})
    config.default_first_layer_share = 1.0
    config.attention = "auto"
    config.freeze_encoder = False
    config.calibrate = placeholder(bool)
    config.sharding = ConfigDict({"fsdp": 1, "accumulate": 1, "remat": False})
    return config


def make_spiral_config(task: str, epochs: int, steps: int) -> ConfigDict:
    config = _add_training_fields(make_run_config(task, SPIRAL_FIELDS), epochs, steps)
    config.optimizer.weight_decay = 0.0
    config.sharding = ConfigDict({"fsdp": 1, "accumulate": placeholder(int)})
    config.dtype = "float32"  # bfloat16 is coarser than a good shape model's error
    return config


def make_run_config(task: str, model_fields: Mapping[type, Sequence[str]]) -> ConfigDict:
    """An unset model field comes from `init.checkpoint`, or else from the defaults."""
    config = ConfigDict({"task": task, "seed": 0, "reorient": True})
    config.data = ConfigDict({"dir": "", "validation": 0.0, "train_share": 1.0, "test": True, "threads": 2})
    config.data.update(
        {"table": "", "target": "", "group": "", "split": "", "folds": placeholder(int), "split_seed": 0}
    )
    config.init = ConfigDict({"checkpoint": ""})
    config.model = ConfigDict(
        {name: placeholder(field_type) for field_type, names in model_fields.items() for name in names}
    )
    return config


def _add_training_fields(config: ConfigDict, epochs: int, steps: int) -> ConfigDict:
    """Unless `epochs` is set, a run lasts the given epochs or the given steps, whichever is longer."""
    config.epochs = placeholder(int)
    config.default_length = ConfigDict({"epochs": epochs, "steps": steps})
    config.batch_size = 32
    config.optimizer = ConfigDict(
        {"name": "adamw", "learning_rate": placeholder(float), "base_rate": 1e-3, "weight_decay": 0.05, "warmup": 0.05}
    )
    config.dtype = "auto"
    config.log_every = 20
    config.checkpoint_every = 500
    config.keep_every = 0
    config.eval_every = 0
    config.profile = False
    return config
