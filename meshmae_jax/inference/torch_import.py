"""Turns a checkpoint of the MeshMAE authors' PyTorch code into a workdir."""

import dataclasses
import re
import warnings
from collections.abc import Sequence

import numpy as np
from etils import epath
from flax.traverse_util import unflatten_dict

from meshmae_jax.architecture import Architecture
from meshmae_jax.spec import Spec
from meshmae_jax.tasks.classify import Classify
from meshmae_jax.tasks.pretrain import Pretrain
from meshmae_jax.training.checkpoints import CHECKPOINT_DIRECTORY, CheckpointStore, check_shapes
from meshmae_jax.training.workdir import CONFIG_FILE, write_json
from meshmae_jax.types import Params
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.settings import Settings

PADDED_PATCHES, PAPER_PROXY_FACES = 256, 500
# The reference's layer names and ours. Its decoder is omitted, since it needs a class token.
LAYER_PATHS = {
    r"to_patch_embedding\.1": "encoder/patch",
    r"to_patch_embedding\.2": "encoder/patch_norm",
    r"pos_embedding\.0": "encoder/position/mlp/fc1",
    r"pos_embedding\.2": "encoder/position/mlp/fc2",
    r"blocks\.(\d+)\.(?:attn\.)?(norm1|norm2|qkv|proj)": r"encoder/transformer/block_\1/\2",
    r"blocks\.(\d+)\.mlp\.(fc1|fc2)": r"encoder/transformer/block_\1/mlp/\2",
    r"norm": "encoder/transformer/norm",
    r"head": "head",
}


def import_checkpoint(path: epath.Path, workdir: epath.Path, heads: int, classes: Sequence[str] = ()) -> Spec:
    """A classifier's classes are named 0, 1, ... unless `classes` names them."""
    if (workdir / CONFIG_FILE).exists() or (workdir / CHECKPOINT_DIRECTORY).exists():
        raise InputError(f"{workdir} contains a different run; choose another workdir")
    params = convert_reference_names(_read_state_dict(path))
    if "patch" not in params.get("encoder", {}):
        raise InputError(f"{path} is not a MeshMAE checkpoint: it has no to_patch_embedding")
    depth = sum(name.startswith("block_") for name in params["encoder"].get("transformer", {}))
    width, class_count = params["encoder"]["patch"]["kernel"].shape[1], len(params.get("head", {}).get("bias", ()))
    if classes and len(classes) != class_count:
        raise InputError(f"{len(classes)} class names were given, and the checkpoint has {class_count} classes")
    task_type = Classify if class_count else Pretrain
    spec = Spec(
        task_type.name,
        Architecture(width, depth, heads, features="raw", frame="reference", locality=0.0, pad_to=PADDED_PATCHES),
        Settings(proxy_faces=PAPER_PROXY_FACES),
        tuple(classes or map(str, range(class_count))),
    )
    expected_shapes = task_type(spec).get_param_shapes()
    expected_shapes.pop("decoder", None)
    check_shapes(params, expected_shapes, f"{path} does not match the MeshMAE architecture")

    workdir.mkdir(parents=True, exist_ok=True)
    with CheckpointStore(workdir, spec) as checkpoints:
        checkpoints.save(0, params)
    write_json(workdir / CONFIG_FILE, {"task": "import-torch", "model": dataclasses.asdict(spec.model)})
    return spec


def _read_state_dict(path: epath.Path) -> dict[str, np.ndarray]:
    try:
        import torch
    except ImportError as error:
        raise InputError("import-torch needs the `torch` extra: pip install 'meshmae-jax[torch]'") from error
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch's own message advises loading it unsafely
            raise InputError(f"{path} is not a file of plain PyTorch weights ({type(error).__name__})") from error
    if not isinstance(state, dict):
        raise InputError(f"{path} contains no state dict")
    state = next((state[key] for key in ("model", "state_dict") if isinstance(state.get(key), dict)), state)
    tensors = {str(name).removeprefix("module."): value for name, value in state.items() if torch.is_tensor(value)}
    return {name: value.detach().float().numpy() for name, value in tensors.items()}


def convert_reference_names(state: dict[str, np.ndarray]) -> Params:
    """Returns a state dict's encoder and head as Flax parameters, whose kernels are transposed."""
    flat = {}
    for name, value in state.items():
        layer, _, kind = name.rpartition(".")
        for pattern, path in LAYER_PATHS.items():
            if match := re.fullmatch(pattern, layer):
                leaf = "bias" if kind == "bias" else "kernel" if value.ndim == 2 else "scale"
                flat[f"{match.expand(path)}/{leaf}"] = np.ascontiguousarray(value.T)
    return unflatten_dict(flat, sep="/")
