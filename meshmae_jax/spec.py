"""The description that a checkpoint stores: all that rebuilding its model and preprocessing new files require."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from meshmae_jax.architecture import Architecture, SpiralArchitecture
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.features import FEATURE_NAMES, NUM_FEATURES
from meshmae_preprocess.settings import Settings, parse_settings
from meshmae_preprocess.template import Template

FORMAT_VERSION = 8
NUMBERS, POSITIVE_NUMBERS = "numbers", "positive numbers"
SEARCH_ITEM = "search"  # in `Spec.arrays`: the projection that marks an encoder as trained for search
type Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Spec[Model: (Architecture, SpiralArchitecture)]:
    """Describes any checkpoint. docs/formats.md lists the stored fields."""

    task: str
    model: Model
    preprocessing: Settings = dataclasses.field(default_factory=Settings)
    classes: tuple[str, ...] | tuple[int, ...] = ()  # class names, or the values of per-face labels
    part_names: tuple[str, ...] = ()  # of the per-face labels in `classes`, if the dataset names them
    feature_mean: tuple[float, ...] = (0.0,) * NUM_FEATURES
    feature_std: tuple[float, ...] = (1.0,) * NUM_FEATURES
    mask_ratio: float = 0.5
    votes_turned: bool = False  # whether predictions average over the four rotations by 180 degrees
    input_mean: tuple[float, ...] = ()  # of each channel of `preprocessing.attributes`, which are the model's inputs
    input_std: tuple[float, ...] = ()
    class_weights: tuple[float, ...] = ()  # in a segmenter's loss; empty if they are equal
    mirror_axis: int = 0
    mirrored_classes: tuple[int, ...] = ()  # the class index of each class's mirror image; empty without mirroring
    has_vertex_labels: bool = False  # whether the training labels were given for vertices
    boundary_costs: tuple[float, ...] = ()  # of a label boundary, by dihedral angle; empty without refinement
    refinement_strength: float = 0.0
    target_names: tuple[str, ...] = ()  # of a regression's columns or attributes
    uses_size: bool = False  # whether the model receives each mesh's measurements in the file's units
    # The table columns that the model receives, each with NUMBERS, POSITIVE_NUMBERS or its categories.
    input_columns: dict[str, str | list[str]] = dataclasses.field(default_factory=dict)
    mesh_input_mean: tuple[float, ...] = ()  # of the measurements, and then of the channels of `input_columns`
    mesh_input_std: tuple[float, ...] = ()
    temperature: float = 1.0  # divides the logits, so that probabilities are calibrated
    class_biases: tuple[float, ...] = ()  # then added to a segmenter's logits, if it has class weights
    # By checkpoint item, such as a spiral network's `template` or a patch model's `pose`.
    arrays: dict[str, Arrays] = dataclasses.field(default_factory=dict)

    @property
    def output_count(self) -> int:
        """The number of a head's logits or regression outputs."""
        return len(self.classes or self.target_names)

    def describe_head_interface(self) -> tuple[object, ...]:
        """Returns what two models of one task and the same classes must also share for a head to fit both."""
        return self.target_names, self.uses_size, list(self.input_columns.items())

    @property
    def template(self) -> Template:
        return Template.from_arrays(self.arrays["template"])

    @property
    def position_mean(self) -> Float[np.ndarray, "#vertices 3"]:
        """A spiral network receives `(positions - position_mean) / position_scale`."""
        return self.arrays["template"]["mean"]

    @property
    def position_scale(self) -> Float[np.ndarray, "#vertices #3"]:
        return self.arrays["template"]["scale"]

    @property
    def position_std(self) -> float:
        """The root mean square of `position_scale`, in the data's units."""
        return float(np.sqrt(np.mean(np.square(self.position_scale, dtype=float))))

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(dataclasses.replace(self, arrays={})) | {"arrays": sorted(self.arrays)}
        return {"format_version": FORMAT_VERSION, "feature_names": FEATURE_NAMES, **fields}


type SpiralSpec = Spec[SpiralArchitecture]


def parse_spec(stored: dict[str, Any], read_arrays: Callable[[str], Arrays]) -> Spec:
    """Builds a spec from a checkpoint's JSON of any format version. `read_arrays` reads a checkpoint item by name."""
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in migrate_spec(stored).items()
    }
    if (names := fields.pop("feature_names")) != FEATURE_NAMES:
        raise InputError(f"the checkpoint's features are {', '.join(names)}, not {', '.join(FEATURE_NAMES)}")
    architecture_type = SpiralArchitecture if "template" in fields["arrays"] else Architecture
    fields["model"] = architecture_type(**fields["model"])
    fields["preprocessing"] = parse_settings(fields["preprocessing"])
    fields["arrays"] = {item: read_arrays(item) for item in fields["arrays"]}
    if stored["format_version"] == 4 and (pose := fields["arrays"].get("pose")):
        # Its logits were linear in the scores, as arcsinh is near 0.
        pose |= {"weights": pose["weights"] / 1000, "inverse_temperature": np.array(1000, np.float32)}
    return Spec(**fields)


def migrate_spec(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of the current format version that give the stored model's outputs."""
    fields = dict(stored)
    version = fields.pop("format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"the checkpoint has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade meshmae-jax"
        )
    is_spiral_network = "feature_names" not in fields or "template" in fields.get("arrays", ())
    if version < 6 and not is_spiral_network:
        fields["model"] = {"falloff": "linear", "decoder_attention": "self", "face_layers": 0, **fields["model"]}
    if version < 3 and not is_spiral_network:
        fields["model"] = {"locality": 0.0, "face_slopes": False, **fields["model"]}
    if version < 4 and is_spiral_network:
        fields["model"] = {**fields["model"], "gate_limit": 0.0}
        fields |= {"feature_names": FEATURE_NAMES, "preprocessing": {}, "arrays": ["template"]}
    return {"arrays": [], **fields}
