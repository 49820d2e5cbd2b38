"""Groups the shapes that are near-identical, such as rescans of one object, so that no drawn split separates them."""

import numpy as np

from meshmae_jax.data.source import DataSource
from meshmae_jax.data.splits import merge_groups
from meshmae_preprocess.errors import escape_filename, format_count
from meshmae_preprocess.geometry.mesh import Indices, Mesh
from meshmae_preprocess.patches import PATCH_FACES, VERTICES_PER_PATCH


def group_near_duplicates(source: DataSource) -> tuple[Indices, list[str]]:
    """Returns `source.shapes.group_ids` with the groups of near-identical shapes merged, and lines for the user."""
    from meshmae_preprocess.geometry.duplicates import RESCAN_TOLERANCE, group_duplicates  # Numba is slow to import

    def read_first_variant(shape: int) -> Mesh:
        vertices = source.read(source.shapes.starts[shape], ["vertices"])["vertices"]
        faces = VERTICES_PER_PATCH * np.arange(len(vertices))[:, None, None] + PATCH_FACES
        return Mesh(vertices.reshape(-1, 3).astype(float), faces.reshape(-1, 3).astype(np.int32))

    shapes = source.shapes
    leaders = group_duplicates(read_first_variant, len(shapes.files), RESCAN_TOLERANCE)
    is_new = shapes.group_ids != shapes.group_ids[leaders]
    is_split = (
        is_new & (shapes.splits != shapes.splits[leaders]) & (shapes.splits != "") & (shapes.splits[leaders] != "")
    )
    messages = []
    for mask, description in (
        (is_new & ~is_split, "to another, and no fold or drawn split separates the two"),
        (is_split, "to one in another of the given splits, which makes the metrics optimistic"),
    ):
        if mask.any():
            first, second = (escape_filename(shapes.files[shape]) for shape in (mask.argmax(), leaders[mask.argmax()]))
            count = format_count(int(mask.sum()), "mesh is", "meshes are")
            messages.append(f"{count} near-identical {description}, such as {first} and {second}")
    return merge_groups(shapes.group_ids, leaders), messages
