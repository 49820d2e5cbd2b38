"""One class for each mesh."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from meshmae_jax.data.source import DataSource
from meshmae_jax.models.transformer import Dense
from meshmae_jax.spec import Spec
from meshmae_jax.tasks.base import AttributeDescriptor, SpecRequest, Task
from meshmae_jax.tasks.mesh_task import MeshTask
from meshmae_jax.tasks.metrics import compute_class_weights
from meshmae_jax.tasks.patch_task import POOLED_VARIANTS
from meshmae_jax.tasks.regress import RegressionProbe
from meshmae_jax.types import NO_LABEL
from meshmae_preprocess.geometry.mesh import Attribute, Kind, Level


@dataclasses.dataclass(frozen=True)
class Classify(MeshTask):
    name = "classify"
    output = AttributeDescriptor(Level.MESH, Kind.CATEGORY)
    target_description = "class directories, or a class in the column data.target of data.table"
    max_variants = POOLED_VARIANTS

    label_smoothing: float = 0.0

    @classmethod
    def read_targets(cls, source: DataSource) -> Attribute:
        labels = source.shapes.labels
        return Attribute(Level.MESH, Kind.CATEGORY, labels, labels != NO_LABEL, source.class_names)

    @classmethod
    def make_spec(cls, request: SpecRequest) -> Spec:
        spec = super().make_spec(request)
        counts = np.bincount(request.source.shapes.labels[request.train_shapes], minlength=len(spec.classes))
        return dataclasses.replace(spec, class_weights=compute_class_weights(counts)) if request.balance else spec

    def make_head(self) -> nn.Module:
        return Dense(len(self.spec.classes), kernel_init=nn.initializers.zeros)

    def compute_loss(self, outputs: Float[Array, "... classes"], targets: Int[Array, "..."]) -> Float[Array, "..."]:
        one_hot = jax.nn.one_hot(targets, outputs.shape[-1])
        losses = optax.softmax_cross_entropy(outputs, optax.smooth_labels(one_hot, self.label_smoothing))
        return losses * (one_hot * np.array(self.spec.class_weights)).sum(-1) if self.spec.class_weights else losses


class Probe(Classify):
    """A linear classifier on a frozen encoder."""

    name = "probe"
    is_closed_form = True

    @classmethod
    def get_target_kind(cls) -> None:
        return None

    @classmethod
    def specialize(cls, source: DataSource) -> type[Task]:
        return cls if source.targets is None else RegressionProbe.specialize(source)

    def encode_probe_targets(self, targets: np.ndarray) -> Float[np.ndarray, "shapes classes"]:
        return np.eye(len(self.spec.classes))[targets]
