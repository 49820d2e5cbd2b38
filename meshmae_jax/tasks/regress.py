"""Numbers for each mesh, in the user's units."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float, Key

from meshmae_jax.data.measurements import compute_occupancy
from meshmae_jax.data.mesh_inputs import compute_mesh_inputs
from meshmae_jax.data.source import SHAPE_FIELDS, DataSource
from meshmae_jax.data.statistics import read_sample, subsample_evenly
from meshmae_jax.models.transformer import Dense
from meshmae_jax.spec import Arrays, Spec
from meshmae_jax.tasks.base import AttributeDescriptor, SpecRequest, Task
from meshmae_jax.tasks.calibration import compute_half_widths
from meshmae_jax.tasks.kernel_regression import Targets, apply_kernel_model, fit_kernel_model, fit_linear_model
from meshmae_jax.tasks.mesh_task import MeshTask
from meshmae_jax.tasks.regress_vertices import RegressVertices
from meshmae_jax.tasks.regression_task import RegressionTask, fit_linear_arrays
from meshmae_jax.tasks.target_transform import apply_transform, choose_transform
from meshmae_jax.types import Batch, Params
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Attribute, Indices, Kind, Level

MAX_KERNEL_SHAPES = 1000  # the fit's time is cubic in it
NETWORK_WEIGHTS = np.linspace(0, 1, 21)
MIN_WITHHELD_COUNT = 3  # with fewer values of a target, the two models keep equal weights


class Regress(RegressionTask, MeshTask):
    """Averages the network with a kernel regression on the meshes' occupancy grids, which is better on a small set."""

    name = "regress"
    output = AttributeDescriptor(Level.MESH, Kind.NUMBER)
    target_description = "a value of data.target"

    @classmethod
    def specialize(cls, source: DataSource) -> type[Task]:
        is_per_vertex = source.targets is not None and source.targets.level == Level.VERTEX
        return RegressVertices if is_per_vertex else super().specialize(source)

    @classmethod
    def read_targets(cls, source: DataSource) -> Attribute | None:
        return source.targets

    @classmethod
    def read_training_sample(cls, spec: Spec, request: SpecRequest) -> tuple[Indices, list[Example], np.ndarray, Any]:
        """Returns shapes that start with the calibration shapes, their examples and inputs, and the transform."""
        source, withheld = request.source, request.calibration_shapes
        others = subsample_evenly(np.setdiff1d(request.train_shapes, withheld), MAX_KERNEL_SHAPES - len(withheld))
        shapes = np.concatenate([withheld, others])
        examples = read_sample(source, shapes, len(shapes), ("scale", *SHAPE_FIELDS))
        inputs, groups = np.array([compute_mesh_inputs(example, spec) for example in examples]), source.shapes.group_ids
        assert source.targets is not None
        transforms = [
            choose_transform(
                values, name, lambda column: fit_linear_model(inputs, column[:, None], groups[shapes])[1][:, 0]
            )
            for name, values in zip(spec.target_names, source.targets.values[shapes].T, strict=True)
        ]
        return shapes, examples, inputs, np.column_stack(transforms)

    @classmethod
    def fit_arrays(cls, spec: Spec, request: SpecRequest) -> dict[str, Arrays]:
        assert request.source.targets is not None
        shapes, examples, inputs, transform = cls.read_training_sample(spec, request)
        transformed = apply_transform(request.source.targets.values[shapes], transform)
        groups, seen = request.source.shapes.group_ids[shapes], slice(len(request.calibration_shapes), None)
        descriptors = np.array([compute_occupancy(example, spec.model.frame) for example in examples])
        kernel_model, residuals = fit_kernel_model(inputs, descriptors, transformed, groups)
        linear_arrays, _ = fit_linear_arrays(inputs[seen], transformed[seen], groups[seen])
        arrays = {
            "transform": transform,
            "network_weights": np.full(len(spec.target_names), 0.5),
            "half_widths": compute_half_widths(residuals),
        }
        return {"targets": arrays | linear_arrays, "kernel": kernel_model | {"residuals": residuals}}

    def make_head(self) -> nn.Module:
        return Dense(self.spec.output_count, kernel_init=nn.initializers.zeros)

    def compute_outputs(
        self, params: Params, batch: Batch, keys: Key[Array, "rows segments"] | None = None
    ) -> Float[Array, "rows segments targets"]:
        return self.add_linear_model(super().compute_outputs(params, batch, keys), batch.mesh_inputs)

    def compute_loss(self, outputs: Float[Array, "... targets"], targets: Float[Array, "... targets"]) -> Array:
        return self.compute_errors(outputs, targets).mean(axis=-1)

    def predict(self, variants: Sequence[Example], outputs: Sequence[Any]) -> Attribute:
        arrays = self.spec.arrays["targets"]
        transformed = np.mean(outputs, axis=0, dtype=float) + arrays["weights"][-1]
        if kernel_model := self.spec.arrays.get("kernel"):
            inputs = compute_mesh_inputs(variants[0], self.spec)
            descriptor = compute_occupancy(variants[0], self.spec.model.frame)
            [kernel_values] = apply_kernel_model(kernel_model, inputs[None], descriptor[None])
            transformed = kernel_values + arrays["network_weights"] * (transformed - kernel_values)
        return self.make_prediction(Level.MESH, transformed)

    @classmethod
    def count_calibration_shapes(cls, train_count: int) -> int:
        return min(train_count // 6, 200)

    def calibrate_outputs(self, outputs: Float[np.ndarray, "shapes targets"], targets: np.ndarray) -> Spec:
        """Weights the two models, and scales the kernel model's interval by the ratio of their average's error to its.

        Its held-out residuals cover all training shapes, and so give a steadier quantile than the withheld ones.
        """
        arrays, all_residuals = self.spec.arrays["targets"], self.spec.arrays["kernel"]["residuals"]
        network_residuals = apply_transform(targets, arrays["transform"]) - outputs - arrays["weights"][-1]
        weights, half_widths = arrays["network_weights"].copy(), compute_half_widths(all_residuals)
        for index, pair in enumerate(np.stack([all_residuals[: len(outputs)].T, network_residuals.T], axis=2)):
            kernel, network = pair[np.isfinite(pair).all(axis=1)].T
            if len(kernel) >= MIN_WITHHELD_COUNT:
                errors = np.abs(kernel + NETWORK_WEIGHTS[:, None] * (network - kernel)).mean(axis=1) + 1e-30
                likelihoods = (errors.min() / errors) ** len(kernel)  # of Laplacian errors
                weights[index] = np.average(NETWORK_WEIGHTS, weights=likelihoods)
                half_widths[index] *= np.interp(weights[index], NETWORK_WEIGHTS, errors) / errors[0]
        return self.update_target_arrays(network_weights=weights, half_widths=half_widths)

    def describe_model(self) -> dict[str, Any]:
        has_kernel_model = "kernel" in self.spec.arrays
        return {"network_weights": self.spec.arrays["targets"]["network_weights"].tolist()} if has_kernel_model else {}


class RegressionProbe(Regress):
    """A linear model of a frozen encoder's embedding and the mesh's inputs."""

    name = "regression_probe"
    is_closed_form = True

    @classmethod
    def specialize(cls, source: DataSource) -> type[Task]:
        if super().specialize(source) is not cls:
            raise InputError("a probe predicts one value for each mesh; use regress with freeze_encoder=true")
        return cls

    @classmethod
    def fit_arrays(cls, spec: Spec, request: SpecRequest) -> dict[str, Arrays]:
        *_, inputs, transform = cls.read_training_sample(spec, request)
        zeros = np.zeros((inputs.shape[1] + 1, len(spec.target_names)))
        return {"targets": {"transform": transform, "weights": zeros, "scales": zeros[0] + 1, "half_widths": zeros[0]}}

    def encode_probe_targets(self, targets: np.ndarray) -> Targets:
        return apply_transform(targets, self.spec.arrays["targets"]["transform"])

    def calibrate_outputs(self, outputs: Float[np.ndarray, "shapes targets"], targets: np.ndarray) -> Spec:
        return self.update_target_arrays(half_widths=compute_half_widths(self.encode_probe_targets(targets) - outputs))
