"""Reads the JSON, buffers and accessors of a glTF 2.0 file. Nothing outside the file's directory is opened."""

import base64
import json
import os
import pathlib
import struct
import urllib.parse
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Shaped

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.io.limits import MAX_FILE_BYTES, SizeLimitError, check_decoded_size

type Json = dict[str, Any]

GLB_HEADER = struct.Struct("<4sIII4s")  # magic, version, file length, JSON length, JSON chunk type
CHUNK_HEADER_BYTES = 8
MIN_ACCESSOR_BYTES = 1024  # Every read counts at least this much, which bounds the number of reads.
COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5124: "<i4", 5125: "<u4", 5126: "<f4"}
COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
COMPRESSION_EXTENSIONS = {"KHR_draco_mesh_compression", "EXT_meshopt_compression", "KHR_meshopt_compression"}


class GltfData:
    """A glTF document, whose buffers are loaded on first use."""

    def __init__(self, data: bytes, path: epath.Path) -> None:
        json_bytes, self._binary_chunk = _split_glb(data) if data.startswith(b"glTF") else (data, memoryview(b""))
        try:
            self.document: Json = json.loads(json_bytes.decode("utf-8-sig", "replace").rstrip("\0"))
        except ValueError as error:
            raise InputError(f"not a glTF mesh: invalid JSON: {error}") from error
        version = str(self.document.get("asset", {}).get("version", "2.0"))
        if not version.startswith("2"):
            raise InputError(f"glTF version {version[:20]!r} is not supported; export the file as glTF 2.0")
        compressions = COMPRESSION_EXTENSIONS.intersection(self.document.get("extensionsRequired", ()))
        if compressions:
            raise InputError(f"it uses {min(compressions)}; export it without compression")
        self._path = path
        self._buffers: dict[str, memoryview] = {}
        self._stored_bytes, self._decoded_bytes = len(data), 0

    def get_item(self, collection: str, index: object) -> Json:
        """Returns an entry of a top-level array such as `nodes`, after checking the index."""
        items = self.document.get(collection, [])
        if type(index) is not int or not 0 <= index < len(items):
            raise InputError(f"invalid glTF: {collection}[{index!r:.40}] does not exist")
        return items[index]

    def list_buffer_paths(self) -> list[epath.Path]:
        """Returns the paths of the buffers that are separate files."""
        uris = dict.fromkeys(buffer.get("uri", "") for buffer in self.document.get("buffers", []))
        return [self._resolve_uri(uri) for uri in uris if uri and not uri.startswith("data:")]

    def get_count(self, accessor_index: int) -> int:
        """Returns the number of elements of an accessor, without reading them."""
        return _get_size(self.get_item("accessors", accessor_index), "count")

    def read_accessor(self, index: int) -> Shaped[np.ndarray, "count components"]:
        """Returns an accessor's elements, with sparse values applied and normalized integers converted to floats."""
        accessor = self.get_item("accessors", index)
        dtype = np.dtype(COMPONENT_DTYPES[accessor["componentType"]])
        count, width = _get_size(accessor, "count"), COMPONENT_COUNTS[accessor["type"]]
        values = self._view_elements(accessor, dtype, count, width) if "bufferView" in accessor else None
        self._decoded_bytes += max(count * width * dtype.itemsize, MIN_ACCESSOR_BYTES)
        check_decoded_size(self._decoded_bytes, self._stored_bytes)
        if values is None:
            values = np.zeros((count, width), dtype)
        if sparse := accessor.get("sparse"):
            sparse_count = _get_size(sparse, "count")
            index_dtype = np.dtype(COMPONENT_DTYPES[sparse["indices"]["componentType"]])
            indices = self._view_elements(sparse["indices"], index_dtype, sparse_count, 1)[:, 0]
            values = values.copy()
            values[indices] = self._view_elements(sparse["values"], dtype, sparse_count, width)
        if accessor.get("normalized") and dtype.kind != "f":
            return np.maximum(values / np.iinfo(dtype).max, -1.0)
        return values

    def _view_elements(
        self, reference: Json, dtype: np.dtype, count: int, width: int
    ) -> Shaped[np.ndarray, "count components"]:
        view = self.get_item("bufferViews", reference["bufferView"])
        buffer = self._read_buffer(self.get_item("buffers", view["buffer"]).get("uri", ""))
        data = buffer[_get_size(view, "byteOffset") :][: _get_size(view, "byteLength")]
        data = data[_get_size(reference, "byteOffset") :]
        element_bytes = width * dtype.itemsize
        stride = _get_size(view, "byteStride") or element_bytes
        required_bytes = (count - 1) * stride + element_bytes if count else 0
        if required_bytes > len(data):
            raise InputError(f"truncated file: an accessor needs {required_bytes:,} bytes, and has {len(data):,}")
        return np.ndarray((count, width), dtype, data, strides=(stride, dtype.itemsize))

    def _read_buffer(self, uri: str) -> memoryview:
        if not uri:
            return self._binary_chunk
        if uri not in self._buffers:
            is_embedded = uri.startswith("data:")
            data = base64.b64decode(uri.partition(",")[2]) if is_embedded else self._read_buffer_file(uri)
            self._buffers[uri] = memoryview(data)
        return self._buffers[uri]

    def _read_buffer_file(self, uri: str) -> bytes:
        path = self._resolve_uri(uri)
        if not path.exists():
            raise InputError(f"the buffer {uri[:80]!r} is missing; copy it together with the glTF file")
        self._stored_bytes += path.stat().length
        if self._stored_bytes > MAX_FILE_BYTES:
            raise SizeLimitError(f"the file and its buffers exceed the limit of {MAX_FILE_BYTES // 2**30} GiB")
        return path.read_bytes()

    def _resolve_uri(self, uri: str) -> epath.Path:
        """Returns the path of a buffer, which must be a regular file below the directory of the glTF file."""
        relative = pathlib.PurePosixPath(urllib.parse.unquote(uri).replace("\\", "/"))
        path = self._path.parent / str(relative)
        is_allowed = not (urllib.parse.urlsplit(uri).scheme or relative.is_absolute() or ".." in relative.parts)
        if is_allowed and os.path.exists(path):
            # Content-addressed stores link both files into one other directory.
            target = pathlib.Path(path).resolve()
            roots = (pathlib.Path(self._path.parent).resolve(), pathlib.Path(self._path).resolve().parent)
            is_allowed = target.is_file() and any(target.is_relative_to(root) for root in roots)
        if not is_allowed:
            raise InputError(f"the buffer {uri[:80]!r} is not a file below the directory of the glTF file")
        return path


def _split_glb(data: bytes) -> tuple[bytes, memoryview]:
    """Returns the JSON chunk and the binary chunk."""
    if len(data) < GLB_HEADER.size:
        raise InputError("truncated file: the GLB header is incomplete")
    _, version, file_length, json_length, _ = GLB_HEADER.unpack_from(data)
    if version != 2:
        raise InputError(f"GLB version {version} is not supported; export the file as glTF 2.0")
    if len(data) < file_length:
        raise InputError(f"truncated file: the header declares {file_length:,} bytes, and it has {len(data):,}")
    json_end = GLB_HEADER.size + json_length
    return data[GLB_HEADER.size : json_end], memoryview(data)[json_end + CHUNK_HEADER_BYTES :]


def _get_size(item: Json, key: str) -> int:
    """Returns a count, length or offset, which is 0 by default."""
    value = item.get(key, 0)
    if value != int(value) or value < 0:
        raise InputError(f"invalid glTF: {key}={value!r:.40} is not a non-negative integer")
    return int(value)
