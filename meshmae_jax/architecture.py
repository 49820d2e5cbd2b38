"""The `model.*` fields of a config. Checkpoints store them by name, and docs/configuration.md describes each."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.spirals import MAX_WHOLE_MESH_VERTICES
from meshmae_preprocess.template import LEVELS, SPIRAL_LENGTH, Template

PATCH_CHOICES = {
    "position": ("centre", "learned", "face_max", "flattened"),
    "face_order": ("original", "rotate_left", "rotate_right", "random"),
    "features": ("conditioned", "standardised", "raw"),
    "frame": ("centred", "principal", "reference"),
    "pooling": ("max", "mean"),
    "falloff": ("quadratic", "linear"),
    "decoder_attention": ("cross", "self"),
}
ADAPTIVE_LEVEL_COUNTS = {"static": 0, "II": 2, "III": 3, "IV": 4}  # by variant; the coarsest levels are adaptive
SPIRAL_CHOICES = {
    "variant": tuple(ADAPTIVE_LEVEL_COUNTS),
    "activation": ("elu", "relu", "gelu", "identity"),
    "weights": ("vertex", "position", "none"),
}
FINE_POOLED_LENGTH = 19  # a vertex and its two rings, in a regular mesh
MAX_RANK = 16


@dataclasses.dataclass(frozen=True)
class Architecture:
    """MeshMAE's architecture. The default sizes are those of the paper's ViT-B."""

    width: int = 768
    depth: int = 12
    heads: int = 12
    decoder_width: int = 512
    decoder_depth: int = 6
    decoder_heads: int = 16
    position: str = "centre"
    face_order: str = "original"
    features: str = "conditioned"
    frame: str = "centred"
    pooling: str = "max"
    locality: float = 4.0
    falloff: str = "quadratic"
    window: int = 0
    decoder_attention: str = "cross"
    face_slopes: bool = True  # segmentation heads stored before format 3 have none
    face_layers: int = 3  # convolutions in a segmentation head
    pad_to: int = 0  # each mesh is padded to this many patches, as imported PyTorch weights expect

    def __post_init__(self) -> None:
        _check_choices(self, PATCH_CHOICES)
        for prefix in ("", "decoder_"):
            _check_positive(self, [prefix + name for name in ("width", "depth", "heads")])
            width, heads = getattr(self, prefix + "width"), getattr(self, prefix + "heads")
            if width % heads:
                raise InputError(f"model.{prefix}width={width} cannot be split into model.{prefix}heads={heads} heads")

    @property
    def general_depth(self) -> int:
        """The number of a search encoder's blocks that transfer to other shapes. The rest specialize in its losses."""
        return math.ceil(2 * self.depth / 3)


@dataclasses.dataclass(frozen=True)
class SpiralArchitecture:
    """The architecture of a spiral network. Level 0 is the finest level of the template's hierarchy."""

    channels: str = "16,16,16,32"
    latent: int = 8
    variant: str = "III"
    kernel_size: int = 9
    dilation: int = 1
    activation: str = "elu"
    rank: float = 1.0
    weights: str = "vertex"
    gate: bool = True
    pooling: bool = True
    pooled_lengths: str = "0,0,0,0"
    constant_input: bool = False
    gate_limit: float = 4.0  # the largest magnitude of an adaptive layer's gate; 0 leaves it unbounded

    def __post_init__(self) -> None:
        _check_choices(self, SPIRAL_CHOICES)
        _check_positive(self, ("latent", "kernel_size", "dilation"))
        for name, minimum in (("channels", 1), ("pooled_lengths", 0)):
            values = getattr(self, name).split(",")
            are_valid = all(value.strip().isdecimal() and int(value) >= minimum for value in values)
            if len(values) != LEVELS or not are_valid:
                raise InputError(
                    f"model.{name} must be {LEVELS} numbers of at least {minimum}, separated by commas, "
                    f"not {getattr(self, name)!r}"
                )
        if not 0 < self.rank <= MAX_RANK:
            raise InputError(f"model.rank must be above 0 and at most {MAX_RANK}, not {self.rank}")
        if not 0 <= self.gate_limit < math.inf:
            raise InputError(f"model.gate_limit must be finite and at least 0, not {self.gate_limit}")
        if (self.kernel_size - 1) * self.dilation >= SPIRAL_LENGTH:
            raise InputError(
                f"model.kernel_size={self.kernel_size} with model.dilation={self.dilation} exceeds the "
                f"{SPIRAL_LENGTH} vertices of a spiral"
            )

    @property
    def widths(self) -> list[int]:
        """The number of channels on each level."""
        return [int(value) for value in self.channels.split(",")]

    def is_adaptive(self, level: int) -> bool:
        return level >= LEVELS - ADAPTIVE_LEVEL_COUNTS[self.variant]

    def compute_rank(self, input_channels: int) -> int:
        """Returns the number of channels inside an adaptive layer."""
        return max(1, round(self.rank * input_channels))

    def compute_pooled_length(self, level: int, template: Template) -> int:
        """Returns the maximum number of vertices that an adaptive layer on `level` pools."""
        vertex_count, spiral_length = template.spirals[level].shape
        length = int(self.pooled_lengths.split(",")[level])
        if length > spiral_length:
            raise InputError(
                f"model.pooled_lengths is {length} on level {level}, whose spirals have {spiral_length} vertices"
            )
        return length or (vertex_count if vertex_count <= MAX_WHOLE_MESH_VERTICES else FINE_POOLED_LENGTH)


def _check_choices(architecture: object, choices_by_field: Mapping[str, Sequence[str]]) -> None:
    for name, choices in choices_by_field.items():
        if (value := getattr(architecture, name)) not in choices:
            raise InputError(f"model.{name} must be one of {', '.join(choices)}, not {value!r}")


def _check_positive(architecture: object, field_names: Sequence[str]) -> None:
    for name in field_names:
        if (value := getattr(architecture, name)) < 1:
            raise InputError(f"model.{name} must be 1 or more, not {value}")
