"""The size limits that all mesh formats share."""

from meshmae_preprocess.errors import InputError

MAX_FACES = 50_000_000
MAX_VERTICES = 3 * MAX_FACES
MAX_FILE_BYTES = 8 * 2**30
MAX_POLYGON_CORNERS = 20_000
MAX_ATTRIBUTE_VALUES = 10**9
# A file may decode to MIN_EXPANSION_BYTES, plus MAX_EXPANSION_RATIO times its size.
MAX_EXPANSION_RATIO = 200
MIN_EXPANSION_BYTES = 2**26


class SizeLimitError(InputError):
    """The input exceeds a documented size limit."""


def check_mesh_size(num_vertices: int, num_faces: int) -> None:
    """Raises a SizeLimitError if either count exceeds its limit."""
    for count, limit, name in ((num_faces, MAX_FACES, "faces"), (num_vertices, MAX_VERTICES, "vertices")):
        if count > limit:
            raise SizeLimitError(f"{count:,} {name} exceed the limit of {limit:,}")


def check_attribute_size(value_count: int) -> None:
    """Raises a SizeLimitError before attributes are repeated or padded to too many values."""
    if value_count > MAX_ATTRIBUTE_VALUES:
        raise SizeLimitError(f"{value_count:,} attribute values exceed the limit of {MAX_ATTRIBUTE_VALUES:,}")


def check_decoded_size(decoded_bytes: int, stored_bytes: int) -> None:
    """Rejects a decompression bomb before its data is decoded."""
    limit = min(MAX_FILE_BYTES, MIN_EXPANSION_BYTES + MAX_EXPANSION_RATIO * stored_bytes)
    if decoded_bytes > limit:
        raise SizeLimitError(
            f"{decoded_bytes:,} decoded bytes exceed the limit of {limit:,} for a file of {stored_bytes:,} bytes"
        )


def reject_doctype(*_declaration: object) -> None:
    """Handles an XML parser's DOCTYPE event. No mesh format uses one, and its entities can expand exponentially."""
    raise InputError("XML with a DOCTYPE declaration is not supported")
