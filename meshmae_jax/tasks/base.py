"""The interface between a task and the code that trains, evaluates and applies it."""

import abc
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Array, Float, Int, Key

from meshmae_jax.data.augmentation import Augmentation
from meshmae_jax.data.sampler import BatchSampler
from meshmae_jax.data.source import DataSource
from meshmae_jax.models.transformer import ComputeConfig
from meshmae_jax.program_cache import trace_once
from meshmae_jax.spec import Spec
from meshmae_jax.types import Params
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Attribute, Indices, Kind, Level

type BatchFunction = Callable[[Params, Any], Any]
type Scores = dict[str, np.ndarray]  # each has a row for each scored shape; `index` is that shape's, within its split
type Losses = dict[str, Float[Array, "rows segments"]]

BASELINE_PREFIXES = ("baseline_", "pca_")
TASK_TYPES: dict[str, type["Task"]] = {}


class AttributeDescriptor(NamedTuple):
    """The attribute that a task predicts. `names` are the columns of a numeric one."""

    level: Level
    kind: Kind
    names: tuple[str, ...] = ()


class Metrics(NamedTuple):
    """A task's results on one split, by their keys in result.json."""

    values: Mapping[str, Any]
    baseline_values: Mapping[str, float] = {}  # these keys have no prefix for the test split
    confusion: Int[np.ndarray, "classes classes"] | None = None  # true classes in rows
    scores: Scores | None = None  # what `Task.summarize_scores` computed the values from


class SpecRequest(NamedTuple):
    """All that determines a new run's spec."""

    source: DataSource
    train_shapes: Indices
    model_overrides: Mapping[str, Any]  # the `model.*` fields that the config sets
    pretrained_spec: Spec | None = None
    pretrained_modules: Sequence[str] = ()  # the top-level keys of the pretrained parameters
    evaluates_only: bool = False  # `epochs=0`, with a pretrained model
    trains_encoder: bool = True
    mask_ratio: float | None = None
    rotation: str | None = None  # `augment.rotation`, if the config sets it
    reorient: bool = True
    inputs: str | None = None  # `data.inputs`, if the config sets it
    mirror: bool = False
    balance: bool = False
    refine: bool = False
    uses_size: bool = False  # whether `data.inputs` has the absolute size
    calibration_shapes: Indices = np.empty(0, int)  # the training shapes that the first steps leave out


@runtime_checkable
class ShapeSet(Protocol):
    """The shapes of one split. Each process iterates over its own shard of them."""

    def __len__(self) -> int: ...

    def run(
        self,
        function: BatchFunction,
        params: Params,
        per_patch: bool = False,
        fields: Sequence[str] = (),
        max_variants: int | None = None,
    ) -> Iterator[tuple[Sequence[Example], list[Any]]]:
        """Yields each shape's variants, with the extra record `fields`, and the output of `function` for each."""

    def read(self, fields: Sequence[str] = (), max_variants: int | None = None) -> Iterator[Sequence[Example]]:
        """Yields each shape's variants, as `run` does."""

    def read_targets(self) -> np.ndarray:
        """Returns the per-mesh target of every shape, on every process."""

    def sum_over_hosts(self, values: np.ndarray) -> np.ndarray: ...

    def gather_from_hosts[Value](self, value: Value) -> list[Value]: ...

    def subsample(self, max_count: int) -> "ShapeSet": ...

    def compute_pca(self, component_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean shape (vertices, 3) and the components (coordinates, components) of registered meshes."""


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """A model with its loss, prediction and metrics. Defining a subclass with a `name` registers it.

    A subclass's own dataclass fields receive the config's `loss.*` fields.
    """

    name: ClassVar[str]
    output: ClassVar[AttributeDescriptor | None] = None  # None if the task only trains an encoder
    architecture_type: ClassVar[type]
    preprocess_command: ClassVar[str]  # the subcommand of `meshmae-preprocess` that writes its datasets
    settings_type: ClassVar[type]  # of those datasets
    record_fields: ClassVar[tuple[str, ...]]  # those that the model reads
    target_description: ClassVar[str] = "targets"  # for error messages
    is_closed_form: ClassVar[bool] = False  # whether it is fitted without a training loop
    controls: ClassVar[Mapping[str, Mapping[str, Any]]] = {}  # further runs, by name, with their `model.*` overrides

    spec: Spec
    compute: ComputeConfig = dataclasses.field(default_factory=ComputeConfig)
    augmentation: Augmentation = dataclasses.field(default_factory=Augmentation)

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            return
        previous = TASK_TYPES.get(cls.name)
        if previous and previous.__module__.startswith("meshmae_jax.") and previous.__module__ != cls.__module__:
            raise InputError(f"{cls.__name__}.name={cls.name!r} is the name of a built-in task; choose another")
        TASK_TYPES[cls.name] = cls

    @classmethod
    def get_target_kind(cls) -> Kind | None:
        """Returns how to read the column `data.target`, or None if its cells decide."""
        return cls.output.kind if cls.output else None

    @classmethod
    def predicts_categories(cls, level: Level) -> bool:
        return cls.output is not None and (cls.output.level, cls.output.kind) == (level, Kind.CATEGORY)

    @classmethod
    def specialize(cls, source: DataSource) -> type["Task"]:
        """Returns the task that suits the targets of `source`, for a config that serves several."""
        return cls

    @classmethod
    def read_targets(cls, source: DataSource) -> Attribute | None:
        """Returns a value for each shape of `source`. The task skips the shapes that are not `valid`."""
        return None

    @classmethod
    @abc.abstractmethod
    def make_spec(cls, request: SpecRequest) -> Spec:
        """Takes each unset field from the pretrained spec, the training meshes or the defaults."""

    @classmethod
    def describe_spec(cls, spec: Spec) -> list[str]:
        """Returns lines that tell the user what `make_spec` inferred."""
        return []

    @classmethod
    def infer_config_defaults(cls, spec: Spec, request: SpecRequest) -> dict[str, Any]:
        """Returns the defaults that a new run's training data determine. They precede `get_config_defaults`."""
        return {}

    @classmethod
    @abc.abstractmethod
    def get_config_defaults(cls, spec: Spec, base_rate: float, batch_size: int) -> dict[str, Any]:
        """Returns values for the training fields that a config may leave unset, by their dotted names."""

    @abc.abstractmethod
    def make_sampler(
        self, source: DataSource, shapes: Indices, batch_size: int, seed: int, row_multiple: int
    ) -> BatchSampler: ...

    @abc.abstractmethod
    def init_params(self, key: Key[Array, ""]) -> Params: ...

    def get_param_shapes(self) -> Params:
        init_params = trace_once(lambda seed: self.init_params(jax.random.key(seed)), self.make_program_key("init"))
        return jax.eval_shape(init_params, np.uint32(0))

    def make_program_key(self, function_name: str) -> str:
        """Returns the key of one of this task's functions for `trace_once`; empty for a task of other code."""
        if not type(self).__module__.startswith("meshmae_jax."):
            return ""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "spec"}
        digest = hashlib.sha256(repr((self.name, function_name, fields, self.spec.to_json())).encode())
        for array in jax.tree.leaves(self.spec.arrays):
            digest.update(array.tobytes())
        return digest.hexdigest()

    @abc.abstractmethod
    def compute_losses(self, params: Params, batch: Any, keys: Key[Array, "rows segments"]) -> Losses:
        """Returns each mesh's `loss` and other training metrics. An empty segment may have any finite value."""

    @abc.abstractmethod
    def count_training_flops(self, size: float) -> float:
        """Returns the forward and backward FLOPs for one mesh of `size` patches or vertices."""

    @property
    @abc.abstractmethod
    def embedding_width(self) -> int: ...

    @abc.abstractmethod
    def canonicalize(self, variants: Sequence[Example]) -> Sequence[Example]:
        """Moves the variants of one new mesh into the pose of the training meshes."""

    def prepare_training_mesh(self, variants: Sequence[Example]) -> Sequence[Example]:
        """Returns the variants of one training mesh as training sees them."""
        return variants

    @abc.abstractmethod
    def compute_embeddings(self, params: Params, batch: Any) -> Float[Array, "... width"]: ...

    def compute_outputs(self, params: Params, batch: Any) -> Any:
        """Returns the model's outputs that `predict` combines."""
        raise NotImplementedError

    def predict(self, variants: Sequence[Example], outputs: Sequence[Any]) -> Attribute:
        """Combines the outputs for the variants of one mesh. Evaluation and inference both call this."""
        raise NotImplementedError

    def compute_probabilities(self, variants: Sequence[Example], outputs: Sequence[Any]) -> np.ndarray:
        """Returns the class probabilities behind a categorical prediction."""
        raise NotImplementedError

    def solve_params(self, train_shapes: ShapeSet) -> Params | None:
        """Returns all parameters of a closed-form task, or None if ridge regression is to fit its head."""
        return None

    def complete_spec(self, source: DataSource, train_shapes: Indices) -> Spec:
        """Returns the spec with the parts that only inference needs, which are too slow to delay the first step for."""
        return self.spec

    @classmethod
    def count_calibration_shapes(cls, train_count: int) -> int:
        """Returns about how many training shapes to withhold until `calibrate` has run."""
        return 0

    def calibrate(self, params: Params, shapes: ShapeSet) -> Spec:
        """Returns the spec with the settings that are tuned on withheld `shapes`, late in training."""
        return self.spec

    def fit_baseline(self, train_shapes: ShapeSet) -> Any:
        """Returns a trivial model, which `evaluate` receives."""
        return None

    @abc.abstractmethod
    def evaluate(self, params: Params, shapes: ShapeSet, baseline: Any) -> Metrics:
        """Computes the metrics over all processes, counting each shape once."""

    def summarize_scores(self, scores: Scores) -> dict[str, float]:
        """Returns the metrics of the shapes in `scores`. The name of a baseline's has one of BASELINE_PREFIXES."""
        return {name: values.mean() for name, values in scores.items() if name != "index"}

    def tabulate_scores(self, scores: Scores) -> Scores:
        """Returns the columns of `<split>_predictions.csv`, each (shapes,) or (shapes, rows of one shape)."""
        return {name: values for name, values in scores.items() if name != "index"}

    def make_metrics(self, scores: Scores, confusion: np.ndarray | None = None) -> Metrics:
        summary = self.summarize_scores(scores)
        baseline_values = {name: summary.pop(name) for name in list(summary) if name.startswith(BASELINE_PREFIXES)}
        return Metrics(summary, baseline_values, confusion, scores)

    def describe_model(self) -> dict[str, Any]:
        """Returns the entries of result.json that depend on no split."""
        return {}

    def summarize_training_set(self, params: Params, train_shapes: ShapeSet) -> dict[str, dict[str, Any]]:
        """Returns further JSON files for the workdir, by file name."""
        return {}


def check_overrides_match(pretrained_model: object, overrides: Mapping[str, Any]) -> None:
    """Rejects `model.*` fields that contradict the pretrained architecture."""
    for name, value in overrides.items():
        if (stored := getattr(pretrained_model, name)) != value:
            raise InputError(
                f"model.{name}={value} does not match model.{name}={stored} in init.checkpoint; "
                f"remove the override or set it to {stored}"
            )
