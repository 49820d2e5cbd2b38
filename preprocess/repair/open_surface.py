"""Prepares a mesh to be remeshed as it is, with its boundaries and inner parts, and without a shell around it."""

from typing import NamedTuple

import numpy as np

from meshmae_preprocess.geometry.mesh import Mesh, Points
from meshmae_preprocess.geometry.topology import (
    BOUNDARY,
    cap_boundary_loops,
    compute_face_areas,
    count_components_and_genus,
    find_connected_components,
    find_twins,
    remove_unreferenced_vertices,
    weld_vertices,
)
from meshmae_preprocess.repair.holes import cap_small_holes
from meshmae_preprocess.repair.manifold import cut_to_manifold

# What a base mesh needs for its topology alone.
PATCHES_PER_HANDLE, PATCHES_PER_CLOSED_COMPONENT, PATCHES_PER_BOUNDARY_LOOP = 24, 6, 4
MIN_MANIFOLD_FRACTION = 0.995  # of the area, which must remain when the non-manifold faces are omitted
MAX_SPECK_FRACTION = 0.005  # of the area and of the faces, for all omitted components together
MAX_KEPT_SPECKS = 4  # so few may be labelled parts, and cost few patches
MIN_SHEET_FRACTION = 0.95  # of the area, in the largest component of a scan


class OpenSurface(NamedTuple):
    manifold: Mesh
    capped_hole_count: int
    rim_points: Points
    min_patches: int  # for its components and boundary loops
    max_patches: int  # for its handles too, which often need fewer


def make_open_surface(unit_mesh: Mesh, requires_sheet: bool) -> OpenSurface | None:
    """Returns the mesh as an outward-oriented manifold, or None if too much of it is non-manifold.

    With `requires_sheet`, it also returns None unless the mesh is essentially one component with a boundary.
    """
    if requires_sheet and not _has_boundary(unit_mesh):  # the quickest test, which most closed meshes fail
        return None
    welded = weld_vertices(unit_mesh)
    if not len(welded.faces) or (requires_sheet and not _is_sheet(welded)):
        return None
    manifold = cut_to_manifold(welded)
    if compute_face_areas(*manifold).sum() <= MIN_MANIFOLD_FRACTION * compute_face_areas(*welded).sum():
        return None
    manifold, capped_hole_count = cap_small_holes(_remove_specks(manifold))
    manifold = remove_unreferenced_vertices(manifold)
    if requires_sheet and not _is_sheet(manifold):
        return None
    boundary_halfedges = np.flatnonzero(find_twins(manifold.faces) == BOUNDARY)
    closed, _ = cap_boundary_loops(manifold, boundary_halfedges)
    component_count, genus = count_components_and_genus(closed)

    open_components = find_connected_components(len(manifold.vertices), manifold.faces)[boundary_halfedges // 3]
    min_patches = PATCHES_PER_CLOSED_COMPONENT * (component_count - len(np.unique(open_components)))
    min_patches += PATCHES_PER_BOUNDARY_LOOP * (len(closed.vertices) - len(manifold.vertices))
    rim_points = manifold.vertices[manifold.faces.ravel()[boundary_halfedges]]
    return OpenSurface(manifold, capped_hole_count, rim_points, min_patches, min_patches + PATCHES_PER_HANDLE * genus)


def _has_boundary(mesh: Mesh) -> bool:
    return bool((find_twins(mesh.faces) == BOUNDARY).any())


def _is_sheet(mesh: Mesh) -> bool:
    components = find_connected_components(len(mesh.vertices), mesh.faces)
    areas = np.bincount(components, compute_face_areas(*mesh))
    largest = Mesh(mesh.vertices, mesh.faces[components == areas.argmax()])
    return bool(areas.max() >= MIN_SHEET_FRACTION * areas.sum()) and _has_boundary(largest)


def _remove_specks(manifold: Mesh) -> Mesh:
    """Omits a scanner's many tiny fragments. Their faces get the predictions of the closest patches."""
    components = find_connected_components(len(manifold.vertices), manifold.faces)
    areas, face_counts = np.bincount(components, compute_face_areas(*manifold)), np.bincount(components)
    by_area = np.argsort(areas)
    fractions = np.maximum(np.cumsum(areas[by_area]) / areas.sum(), np.cumsum(face_counts[by_area]) / len(components))
    specks = by_area[fractions < MAX_SPECK_FRACTION]
    if len(specks) <= MAX_KEPT_SPECKS:
        return manifold
    return Mesh(manifold.vertices, manifold.faces[~np.isin(components, specks)])
