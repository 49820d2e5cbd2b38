"""The arrays that pass between the input pipeline, the models and the tasks.

Meshes are packed into `rows` of `length` patches. Each mesh is one of its row's `segments`. A patch has 64 faces and
45 vertices, and a face has 10 features.
"""

from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int

type Params = dict[str, Any]
type Metrics = dict[str, Float[Array, ""]]
type Segments = Int[Array, "rows length"]  # the segment of each patch, or PADDING
type Tokens = Float[Array, "rows length width"]
type Positions = Float[Array, "batch vertices 3"]
type Codes = Float[Array, "batch latent"]
PADDING = -1
NO_LABEL = -1


class Batch(NamedTuple):
    """Meshes packed into rows of patches. The fields are NumPy arrays until the batch is put on a device."""

    vertices: Float[Array, "rows length 45 3"]
    vertex_ids: Int[Array, "rows length 45"]  # equal for copies of one vertex; the meshes of a row share none
    segments: Segments
    patch_index: Int[Array, "rows length"]  # within its mesh; PADDING also for the blank patches of `model.pad_to`
    example_ids: Int[Array, "rows segments"]  # seeds a mesh's masking and augmentation; PADDING for an empty segment
    labels: Int[Array, "rows segments"]  # class indices, or NO_LABEL
    face_labels: Int[Array, "rows length 64"] | None = None  # class indices, or NO_LABEL
    targets: Float[Array, "rows segments channels"] | None = None  # numeric per-mesh attributes
    face_inputs: Float[Array, "rows length 64 inputs"] | None = None  # the attributes in `data.inputs`, standardized
    mesh_inputs: Float[Array, "rows segments mesh_inputs"] | None = None  # its size and table columns, standardized
    face_targets: Float[Array, "rows length 64 targets"] | None = None  # the attributes in `data.target`


class RegisteredBatch(NamedTuple):
    """Meshes that share one topology, one in each row."""

    positions: Positions
    example_ids: Int[Array, "batch 1"]


type AnyBatch = Batch | RegisteredBatch


class Frames(NamedTuple):
    """The transform of each mesh into the model's coordinates, which maps x to `(x - centre) @ axes / radius`."""

    centre: Float[Array, "rows segments 3"]
    axes: Float[Array, "rows segments 3 3"]
    radius: Float[Array, "rows segments"]


class Inputs(NamedTuple):
    """A model's inputs for each patch, in the model's coordinates."""

    features: Float[Array, "rows length 64 10"]
    centres: Float[Array, "rows length 3"]
    offsets: Float[Array, "rows length 45 3"]  # from the patch's centre to its vertices
    segments: Segments
    patch_index: Int[Array, "rows length"]
    face_inputs: Float[Array, "rows length 64 inputs"] | None = None
    vertex_ids: Int[Array, "rows length 45"] | None = None
    mesh_inputs: Float[Array, "rows length mesh_inputs"] | None = None  # equal for the patches of one mesh


class Masking(NamedTuple):
    """A permutation of each row that puts the visible patches first and the masked patches last."""

    order: Int[Array, "rows length"]
    visible: Bool[Array, "rows max_visible"]  # which of the first columns, in that order, are visible patches
    masked: Bool[Array, "rows max_masked"]  # which of the last columns are masked patches
