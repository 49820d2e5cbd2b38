"""The base class of the regressions."""

import abc
import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from meshmae_jax.data.source import DataSource
from meshmae_jax.spec import Arrays, Spec
from meshmae_jax.tasks.base import SpecRequest, Task
from meshmae_jax.tasks.kernel_regression import Targets, fit_linear_model
from meshmae_jax.tasks.patch_task import PatchTask
from meshmae_jax.tasks.target_transform import apply_transform, invert_transform
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Attribute, Indices, Kind, Level

HUBER_DELTA = 0.3  # in standard deviations of the linear model's residuals


class RegressionTask(PatchTask):
    """What the regressions share. The spec's item `targets` has the arrays that their outputs pass through.

    A network predicts what a linear model of the mesh's inputs leaves unexplained, on the scale of `transform`.
    """

    keeps_pose = True
    uses_size = True

    @classmethod
    def specialize(cls, source: DataSource) -> type[Task]:
        if source.targets is None:
            raise InputError("data.target is not set; name columns of data.table, or an attribute of each vertex")
        return cls

    @classmethod
    def make_spec(cls, request: SpecRequest) -> Spec:
        assert request.source.targets is not None
        spec = dataclasses.replace(super().make_spec(request), target_names=request.source.targets.names)
        if request.evaluates_only:
            return spec
        return dataclasses.replace(spec, arrays=spec.arrays | cls.fit_arrays(spec, request))

    @classmethod
    @abc.abstractmethod
    def fit_arrays(cls, spec: Spec, request: SpecRequest) -> dict[str, Arrays]:
        """Returns the spec's items that come from the training targets."""

    def add_linear_model(
        self, outputs: Float[Array, "... targets"], mesh_inputs: Float[Array, "... inputs"] | None
    ) -> Float[Array, "... targets"]:
        """Returns transformed targets, less the linear model's bias, which float32 would round."""
        arrays = self.spec.arrays["targets"]
        assert mesh_inputs is not None
        return mesh_inputs @ arrays["weights"][:-1] + arrays["scales"] * outputs

    def compute_errors(
        self, outputs: Float[Array, "... targets"], targets: Float[Array, "... targets"]
    ) -> Float[Array, "... targets"]:
        """Returns a loss that is linear in large errors, so that outliers do not dominate, and 0 for a NaN target."""
        arrays, is_present = self.spec.arrays["targets"], jnp.isfinite(targets)
        transformed = apply_transform(jnp.where(is_present, targets, 0), arrays["transform"]) - arrays["weights"][-1]
        return (
            is_present * optax.huber_loss((outputs - transformed) / arrays["scales"], delta=HUBER_DELTA) / HUBER_DELTA
        )

    def make_prediction(self, level: Level, transformed: Float[np.ndarray, "... targets"]) -> Attribute:
        arrays = self.spec.arrays["targets"]
        values, *bounds = (
            invert_transform(transformed + sign * arrays["half_widths"], arrays["transform"]) for sign in (0, -1, 1)
        )
        return Attribute(level, Kind.NUMBER, values, interval=np.array(bounds))

    def update_target_arrays(self, **arrays: np.ndarray) -> Spec:
        return dataclasses.replace(
            self.spec, arrays=self.spec.arrays | {"targets": self.spec.arrays["targets"] | arrays}
        )


def fit_linear_arrays(inputs: np.ndarray, transformed: Targets, groups: Indices) -> tuple[Arrays, Targets]:
    """Returns the linear model's `weights` and residual `scales`, and its held-out residuals."""
    weights, residuals = fit_linear_model(inputs, transformed, groups)
    scales = np.maximum(np.sqrt(np.nanmean(np.square(residuals), axis=0)), 1e-3 * np.nanstd(transformed, axis=0))
    return {"weights": weights, "scales": scales}, residuals
