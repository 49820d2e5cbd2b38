"""What the fork server imports while the command imports JAX. Every worker then starts with Numba initialized."""

import numpy as np

import meshmae_jax.inference.preparation  # noqa: F401
from meshmae_preprocess.geometry.topology import compute_face_areas

compute_face_areas(np.eye(3), np.array([[0, 1, 2]], np.int32))  # the first call of any kernel takes 0.3 s
