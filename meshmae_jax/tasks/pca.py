"""The linear shape model: principal component analysis of registered meshes, fitted in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from meshmae_jax.spec import Spec
from meshmae_jax.tasks.autoencode import Autoencode
from meshmae_jax.tasks.base import ShapeSet, SpecRequest
from meshmae_jax.types import Codes, Params, Positions
from meshmae_preprocess.errors import InputError

MAX_DEFAULT_COMPONENTS = 64
EXPLAINED_VARIANCE = 0.9999  # by the default number of components
PRECISION = jax.lax.Precision.HIGHEST  # an accelerator's default would be coarser than a good model's error


class Pca(Autoencode):
    """A code is the component scores, in the data's units. The baseline is the mean shape."""

    name = "pca"
    is_closed_form = True
    baseline_name = "baseline"

    @classmethod
    def make_spec(cls, request: SpecRequest) -> Spec:
        if request.pretrained_spec is not None:
            raise InputError("init.checkpoint does not apply to pca, which is fitted from the data alone")
        spec, mesh_count = super().make_spec(request), len(request.train_shapes)
        if "latent" in request.model_overrides and spec.model.latent >= mesh_count:
            raise InputError(
                f"model.latent={spec.model.latent} needs more than the {mesh_count} training meshes of this run or fold"
            )
        return spec

    @classmethod
    def infer_model_fields(cls, sample: Float[np.ndarray, "meshes vertices 3"]) -> dict[str, int]:
        centred = (sample - sample.mean(axis=0)).reshape(len(sample), -1)
        variances = np.linalg.eigvalsh(centred @ centred.T)[::-1]
        count = 1 + int(np.sum(variances.cumsum() < EXPLAINED_VARIANCE * variances.sum()))
        return {"latent": min(count, MAX_DEFAULT_COMPONENTS)}

    @classmethod
    def describe_spec(cls, spec: Spec) -> list[str]:
        return [f"components: {spec.model.latent}"]

    def init_params(self, key: Key[Array, ""]) -> Params:
        mean = jnp.zeros(self.spec.template.vertices.shape)
        return {"encoder": {"mean": mean, "components": jnp.zeros((mean.size, self.embedding_width))}}

    def solve_params(self, train_shapes: ShapeSet) -> Params:
        mean, components = train_shapes.compute_pca(self.embedding_width)
        signs = np.sign(components[np.abs(components).argmax(axis=0), np.arange(self.embedding_width)])
        return {"encoder": {"mean": mean.astype(np.float32), "components": (signs * components).astype(np.float32)}}

    def encode_positions(self, params: Params, positions: Positions) -> Codes:
        centred = (positions - params["encoder"]["mean"]).reshape(len(positions), -1)
        return jnp.matmul(centred, params["encoder"]["components"], precision=PRECISION)

    def decode_codes(self, params: Params, codes: Codes) -> Positions:
        offsets = jnp.matmul(codes, params["encoder"]["components"].T, precision=PRECISION)
        return params["encoder"]["mean"] + offsets.reshape(len(codes), -1, 3)

    def fit_baseline(self, train_shapes: ShapeSet) -> tuple[np.ndarray, np.ndarray]:
        return self.spec.position_mean, np.zeros((self.spec.position_mean.size, 0))

    def describe_model(self) -> dict[str, float]:
        return {"flops": 4.0 * self.spec.template.vertices.size * self.embedding_width}
