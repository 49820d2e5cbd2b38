"""How meshes become records. Datasets and checkpoints store these settings, so that new files are treated alike."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from meshmae_preprocess.errors import InputError

DEFAULT_PATCHES, DEFAULT_MAX_PATCHES, WHOLE_SURFACE_MAX_PATCHES = 96, 256, 2048
RETRY_MAX_PATCHES = 1024  # for a mesh that DEFAULT_MAX_PATCHES would reject
MIN_PATCHES, MAX_PATCHES, MAX_VARIANTS = 8, 4096, 1000
DEFAULT_IGNORE_LABEL = -1
# Increment it when the same mesh gives other patches, or when a default in `Settings` changes.
REMESHER_VERSION = 3
CLOSED_REMESHER_VERSION = 2  # up to this version, an open surface is wrapped in a shell


@dataclasses.dataclass(frozen=True)
class RegisteredSettings:
    """The settings of meshes that share a template's topology, and are stored without remeshing."""

    topology: str  # the template's digest


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings of meshes that are remeshed into patches."""

    variants: int = 10
    min_patches: int = DEFAULT_PATCHES
    max_patches: int = DEFAULT_MAX_PATCHES  # for a mesh that needs more than `min_patches`
    seed: int = 0
    proxy_faces: int = 0  # if not 0, vertices lie on a simplification of this size, as in the paper
    whole_surface: bool = False  # whether inner and scattered components get patches too
    attributes: str = ""  # the per-vertex or per-face values to store, joined by commas
    remesher_version: int = REMESHER_VERSION

    @property
    def attribute_names(self) -> list[str]:
        return self.attributes.split(",") if self.attributes else []

    def __post_init__(self) -> None:
        base_faces = f"{self.min_patches}:{self.max_patches}"
        if not 1 <= self.variants <= MAX_VARIANTS:
            raise InputError(f"variants must be from 1 to {MAX_VARIANTS}, not {self.variants}")
        if not MIN_PATCHES <= self.min_patches <= self.max_patches <= MAX_PATCHES:
            raise InputError(
                f"base faces must be from {MIN_PATCHES} to {MAX_PATCHES}, the smaller number first, not {base_faces}"
            )
        if "" in self.attribute_names or len(set(self.attribute_names)) < len(self.attribute_names):
            raise InputError(f"attributes must be distinct names joined by commas, not {self.attributes!r}")
        if self.seed < 0:
            raise InputError(f"the seed must be 0 or more, not {self.seed}")
        if self.proxy_faces and self.proxy_faces < MIN_PATCHES:
            raise InputError(f"proxy faces must be 0, or {MIN_PATCHES} or more, not {self.proxy_faces}")


def count_channels(attribute_name: str) -> int:
    return 3 if attribute_name == "colors" else 1


def parse_settings(stored: Mapping[str, Any]) -> Settings:
    """Returns the settings in a dataset's or a checkpoint's JSON, of any format version."""
    return Settings(**{"remesher_version": CLOSED_REMESHER_VERSION, **stored})
