"""The linear shape model, which is the baseline of a learned one."""

from collections.abc import Callable, Iterable

import numpy as np
from jaxtyping import Float

from meshmae_jax.training.sharding import sum_over_hosts

ITERATIONS = 4
OVERSAMPLING = 24  # extra basis vectors, which speed up convergence


def compute_pca(
    read_blocks: Callable[[], Iterable[Float[np.ndarray, "_meshes _vertices 3"]]],
    mesh_count: int,
    vertex_count: int,
    component_count: int,
) -> tuple[Float[np.ndarray, "vertices 3"], Float[np.ndarray, "coordinates components"]]:
    """Returns the mean and the leading components, by subspace iteration (Halko et al. 2011) in constant memory.

    Each call of `read_blocks` passes over this host's meshes; `mesh_count` counts those of all hosts.
    """
    total = sum((block.sum(axis=0) for block in read_blocks()), np.zeros((vertex_count, 3)))
    mean = sum_over_hosts(total) / mesh_count
    product = np.random.default_rng(0).standard_normal((mean.size, component_count + OVERSAMPLING))
    for _ in range(ITERATIONS):
        basis = np.linalg.qr(product).Q
        product = np.zeros_like(basis)  # becomes X'X times the basis
        for block in read_blocks():
            centred = (block - mean).reshape(len(block), -1)
            product += centred.T @ (centred @ basis)
        product = sum_over_hosts(product)
    eigenvectors = np.linalg.eigh(basis.T @ product).eigenvectors[:, ::-1]
    return mean, basis @ eigenvectors[:, : min(component_count, mesh_count - 1)]
