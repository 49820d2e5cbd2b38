"""A model in one safetensors file. Its tensors are `<checkpoint item>/<path>`, and its metadata is JSON."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from meshmae_jax.spec import Spec, parse_spec
from meshmae_jax.types import Params
from meshmae_preprocess.errors import InputError, format_error, retry_io

METADATA_KEY = "meshmae"  # a single key, since safetensors writes several in a random order
HEADER_SIZE_BYTES, MAX_HEADER_SIZE = 8, 100_000_000  # from the safetensors specification
BUILTIN_PREFIX, SUFFIX = "builtin:", ".safetensors"
BUILTIN_DIRECTORY = epath.Path(__file__).parent.parent / "builtin"


class ExportedModel(NamedTuple):
    spec: Spec
    params: Params
    config: Mapping[str, Any]  # some fields of its run's config, by dotted names
    files: Mapping[str, str]  # the text of those files in its workdir that inference reads

    def encode(self) -> bytes:
        tensors = flatten_dict({"params": self.params, **self.spec.arrays}, sep="/")
        metadata = json.dumps({"spec": self.spec.to_json(), "config": self.config, "files": self.files})
        contiguous_tensors = jax.tree.map(lambda tensor: np.asarray(tensor, order="C"), tensors)
        return safetensors.numpy.save(contiguous_tensors, {METADATA_KEY: metadata})


def read_exported_model(path: epath.Path) -> ExportedModel:
    try:
        metadata = retry_io(lambda: _read_metadata(path))
        items = unflatten_dict(safetensors.numpy.load(retry_io(path.read_bytes)), sep="/")
        spec = parse_spec(metadata["spec"], lambda item: items.get(item, {}))
        return ExportedModel(spec, items["params"], dict(metadata["config"]), dict(metadata["files"]))
    except InputError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"the exported model {path} is truncated or corrupt: {format_error(error)}") from error


def _read_metadata(path: epath.Path) -> dict[str, Any]:
    """Reads only the header, so that a large file of another kind is rejected quickly."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(HEADER_SIZE_BYTES), "little")
        header: Any = file.read(header_size) if header_size <= MAX_HEADER_SIZE else b""
    if f'"{METADATA_KEY}"'.encode() not in header:
        raise InputError(f"{path} is neither a workdir nor a file from `meshmae export`")
    return json.loads(json.loads(header)["__metadata__"][METADATA_KEY])


def resolve_builtin(path: epath.Path) -> epath.Path:
    """Returns the file of `builtin:NAME`, and any other path unchanged."""
    if not str(path).startswith(BUILTIN_PREFIX):
        return path
    files = {BUILTIN_PREFIX + file.stem: file for file in BUILTIN_DIRECTORY.glob(f"*{SUFFIX}")}
    if str(path) not in files:
        raise InputError(f"{path} is not a built-in model; this installation has {', '.join(sorted(files)) or 'none'}")
    return files[str(path)]
