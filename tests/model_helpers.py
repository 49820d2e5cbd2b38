"""Examples and assertions that the tests of the operations, the models and the training step share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from helpers import GOLDEN, SAVED_FILES, SMALL_MODEL
from meshmae_jax.architecture import Architecture
from meshmae_jax.spec import Spec
from meshmae_preprocess import read_mesh
from meshmae_preprocess.dataset.examples import make_geometry_example
from meshmae_preprocess.patches import detect_subdivision_patches
from meshmae_preprocess.remesh.remesher import generate_variants
from meshmae_preprocess.settings import Settings

BLOB_PATCHES, TORUS_PATCHES = 96, 40


def make_small_spec(mask_ratio=0.5, **model_fields):
    return Spec("pretrain", Architecture(**SMALL_MODEL | model_fields), mask_ratio=mask_ratio)


@functools.cache
def read_blob_example():
    """Returns the mesh from which the golden values were computed."""
    return make_geometry_example(detect_subdivision_patches(read_mesh(GOLDEN / "blob-0.obj")), True) | {"id": 0}


@functools.cache
def make_torus_example():
    variants = generate_variants(read_mesh(SAVED_FILES / "geo_torus.obj"), Settings(1, TORUS_PATCHES, TORUS_PATCHES))
    return make_geometry_example(next(variants), False) | {"id": 1}


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_values_and_gradients_match(function, reference, *arguments):
    def evaluate(function, arguments):
        return function(*arguments), jax.grad(lambda values: jnp.sin(function(*values)).sum())(arguments)

    with jax.default_matmul_precision("highest"):
        actual, expected = jax.jit(lambda values: (evaluate(function, values), evaluate(reference, values)))(arguments)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=2e-4, rtol=1e-4), actual, expected)
