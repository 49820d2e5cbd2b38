"""The non-rigid fit: a sum of smooth displacement fields, each finer than the last.

Each field is a combination of compactly supported radial basis functions (Wendland 1995) around nodes on the
template. Penalizing their coefficients makes it a Gaussian process, so a region without matches follows its
surroundings. The fields are functions of space, so the two sides of a thin wall and separate components move together.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse
from scipy.spatial import KDTree

from meshmae_preprocess.geometry.mesh import Mesh, Points
from meshmae_preprocess.geometry.sampling import compute_face_normals, interpolate_positions
from meshmae_preprocess.registration.matching import Matches, match_surfaces
from meshmae_preprocess.registration.surface import Samples, Scan

SUPPORT = 2.6  # the radius of a basis function, in node spacings
SOLVER_ITERATIONS = 8
LANDMARK_STAGE_COUNT = 3  # a finer field would fold the surface around a landmark that is slightly misplaced
LANDMARK_WEIGHT = 0.5  # of all landmarks together, where each direction of the surface matches has at most 1
MIN_LANDMARK_COUNT = 20  # fewer landmarks weigh as much each as this many


class Stage(NamedTuple):
    """The settings of one displacement field. Lengths are relative to the template's root mean square radius."""

    spacing: float  # the least distance between nodes
    tolerance: float  # see `match_surfaces`
    stiffness: float
    sample_count: int
    iteration_count: int


STAGES = (
    Stage(0.7, 0.2, 0.002, 1500, 5),
    Stage(0.35, 0.12, 0.005, 2500, 4),
    Stage(0.18, 0.075, 0.015, 5000, 3),
    Stage(0.09, 0.05, 0.03, 10000, 2),
    Stage(0.05, 0.035, 0.06, 16000, 2),
)


class DisplacementBasis(NamedTuple):
    stage: Stage
    samples: Samples
    at_samples: sparse.csr_array  # (samples, nodes)
    at_vertices: sparse.csr_array  # (vertices, nodes)


class LandmarkTargets(NamedTuple):
    """Asks for `interpolation @ vertices` to equal `positions`."""

    interpolation: sparse.csr_array
    positions: Points


def build_bases(mesh: Mesh, samples: Samples, stages: Sequence[Stage]) -> list[DisplacementBasis]:
    """Places the nodes of each stage on a normalized `mesh`."""
    bases, sample_tree, vertex_tree = [], KDTree(samples.points), KDTree(mesh.vertices)
    for stage in stages:
        node_tree, stage_samples = KDTree(_select_nodes(sample_tree, stage.spacing)), samples.take(stage.sample_count)
        at_samples, at_vertices = (
            _evaluate_basis(tree, node_tree, SUPPORT * stage.spacing)
            for tree in (KDTree(stage_samples.points), vertex_tree)
        )
        bases.append(DisplacementBasis(stage, stage_samples, at_samples, at_vertices))
    return bases


def deform_mesh(
    mesh: Mesh, scale: float, bases: Sequence[DisplacementBasis], scan: Scan, landmarks: LandmarkTargets | None
) -> Mesh:
    """Fits `mesh`, which is aligned with `scan` at `scale` times its normalized size."""
    for index, basis in enumerate(bases):
        landmarks = landmarks if index < LANDMARK_STAGE_COUNT else None
        stage, samples = basis.stage, basis.samples
        points = interpolate_positions(mesh, samples.face_indices, samples.weights)
        normals = compute_face_normals(mesh, samples.face_indices)
        scan_samples = scan.samples.take(stage.sample_count)
        design = basis.at_samples
        if landmarks is not None:
            design = sparse.vstack([design, landmarks.interpolation @ basis.at_vertices], format="csr")
            landmark_offsets = landmarks.positions - landmarks.interpolation @ mesh.vertices
        coefficients = np.zeros((design.shape[1], 3))
        for _ in range(stage.iteration_count):
            displacements = design @ coefficients
            moved = points + displacements[: len(points)]
            matches = match_surfaces(
                moved, normals, samples.is_on_boundary, scan, scan_samples, scale * stage.tolerance
            )
            if landmarks is not None:
                matches = append_landmarks(matches, landmark_offsets - displacements[len(points) :])
            coefficients = _solve_coefficients(design, matches, stage.stiffness / len(coefficients), coefficients)
        mesh = Mesh(mesh.vertices + basis.at_vertices @ coefficients, mesh.faces)
    return mesh


def append_landmarks(matches: Matches, offsets: Points) -> Matches:
    """Adds a term for each landmark, which is `offsets` away from its target."""
    weight = LANDMARK_WEIGHT / max(len(offsets), MIN_LANDMARK_COUNT)
    hessians = np.concatenate([matches.hessians, np.broadcast_to(weight * np.eye(3), (len(offsets), 3, 3))])
    return matches._replace(hessians=hessians, forces=np.concatenate([matches.forces, weight * offsets]))


def _select_nodes(tree: KDTree, spacing: float) -> Points:
    """Returns a Poisson disk subset of the tree's points."""
    is_covered, selected = np.zeros(tree.n, bool), []
    for index in range(tree.n):
        if not is_covered[index]:
            is_covered[tree.query_ball_point(tree.data[index], spacing)] = True
            selected.append(index)
    return tree.data[selected]


def _evaluate_basis(point_tree: KDTree, node_tree: KDTree, radius: float) -> sparse.csr_array:
    """Returns the basis functions' values (points, nodes), normalized so that they can reproduce a translation."""
    pairs = point_tree.sparse_distance_matrix(node_tree, radius, output_type="ndarray")
    distances = pairs["v"] / radius
    values = (1 - distances) ** 4 * (4 * distances + 1)
    values /= np.bincount(pairs["i"], values)[pairs["i"]] + 1e-6
    indices = pairs["i"].astype(np.int32), pairs["j"].astype(np.int32)
    return sparse.csr_array((values, indices), (point_tree.n, node_tree.n))


def _solve_coefficients(
    design: sparse.csr_array, matches: Matches, penalty: float, coefficients: Float[np.ndarray, "nodes 3"]
) -> Float[np.ndarray, "nodes 3"]:
    """Minimizes the energy of `matches` plus `penalty * |coefficients|²` by conjugate gradients.

    The matches were made at `coefficients`. The preconditioner is the 3 x 3 block of each node.
    """
    transposed = design.T
    blocks = (transposed @ matches.hessians.reshape(-1, 9)).reshape(-1, 3, 3)
    preconditioner = np.linalg.inv(0.3 * blocks + penalty * np.eye(3))
    residual = transposed @ matches.forces - penalty * coefficients
    direction, previous_norm = np.zeros_like(residual), 1.0
    for _ in range(SOLVER_ITERATIONS):
        preconditioned = np.einsum("nij,nj->ni", preconditioner, residual)
        norm = np.vdot(residual, preconditioned)
        if not norm:
            break
        direction, previous_norm = preconditioned + norm / previous_norm * direction, norm
        product = transposed @ np.einsum("sij,sj->si", matches.hessians, design @ direction) + penalty * direction
        step = norm / np.vdot(direction, product)
        coefficients, residual = coefficients + step * direction, residual - step * product
    return coefficients
