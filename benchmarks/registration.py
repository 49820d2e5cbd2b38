"""Measures `meshmae register` on scans in random poses. The CPU time needs Linux.

python benchmarks/registration.py landmarks TEMPLATE LANDMARKED_SCANS WORK_DIRECTORY
python benchmarks/registration.py vertices TEMPLATE REGISTERED_MESHES WORK_DIRECTORY --cut plane

`landmarks` hides each scan's landmarks, and compares them with the estimates. `vertices` gives each mesh another
connectivity, and compares its own vertices with the registered ones.
"""

import argparse
import contextlib
import ctypes
import os
import pathlib
import resource
import subprocess
import sys

import numpy as np
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from meshmae_preprocess import Mesh, read_mesh, write_mesh
from meshmae_preprocess.attributes.landmark_files import LandmarkFinder
from meshmae_preprocess.attributes.landmark_formats import encode_markups
from meshmae_preprocess.geometry.refine import split_long_edges
from meshmae_preprocess.geometry.sampling import compute_face_centroids
from meshmae_preprocess.geometry.simplify import simplify_mesh
from meshmae_preprocess.geometry.topology import compute_face_areas, remove_unreferenced_vertices
from meshmae_preprocess.repair.manifold import cut_to_manifold

PR_SET_CHILD_SUBREAPER = 36
REMOVED_AREA_FRACTION, HOLE_COUNT = 0.3, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=("landmarks", "vertices"))
    parser.add_argument("template")
    parser.add_argument("meshes", type=pathlib.Path)
    parser.add_argument("work_directory", type=pathlib.Path)
    parser.add_argument("--cut", choices=("plane", "holes"), help="remove 30%% of each mesh's area")
    parser.add_argument("--count", type=int, help="use only the first meshes")
    args = parser.parse_args()

    scan_directory, output_directory = args.work_directory / "scans", args.work_directory / "registered"
    for name in ("scans", "truth"):
        (args.work_directory / name).mkdir(parents=True)
    rng, finder, truths = np.random.default_rng(0), LandmarkFinder(), {}
    for path in sorted(args.meshes.glob("*.ply"))[: args.count]:
        mesh = read_mesh(path)
        rotation, translation = Rotation.random(rng=rng).as_matrix(), rng.normal(size=3) * np.ptp(mesh.vertices)
        if args.measure == "landmarks":
            landmarks = finder.read_landmarks(path).convert_to("")
            points = landmarks.positions
            markups = encode_markups(landmarks._replace(positions=points @ rotation + translation), [""] * len(points))
            (args.work_directory / "truth" / f"{path.stem}.mrk.json").write_bytes(markups)
        else:
            points, mesh = mesh.vertices, change_connectivity(mesh)
        mesh, is_visible = cut_mesh(mesh, points, args.cut, rng)
        write_mesh(scan_directory / path.name, Mesh(mesh.vertices @ rotation + translation, mesh.faces))
        truths[path.name] = points @ rotation + translation, is_visible

    seconds = measure_cpu_seconds("register", args.template, scan_directory, "--out", output_directory, "--keep-failed")
    errors = []
    for name, (points, is_visible) in truths.items():
        path = output_directory / name
        estimates = finder.read_landmarks(path).positions if args.measure == "landmarks" else read_mesh(path).vertices
        distances = np.linalg.norm(estimates - points, axis=1)
        errors.append((distances.mean(), distances[is_visible].mean()))
    for name, values in zip(("all points", "points on the scan"), np.transpose(errors), strict=True):
        print(f"{name}: mean error {values.mean():.4g}, worst of {len(values)} scans {values.max():.4g}")
    print(f"{seconds:.1f} CPU s, with start-up and the templates")


def change_connectivity(mesh: Mesh) -> Mesh:
    """Refines a mesh, and simplifies it to 80% of its face count."""
    size, face_count = np.ptp(mesh.vertices), len(mesh.faces)
    refined = split_long_edges(cut_to_manifold(Mesh(mesh.vertices / size, mesh.faces)), 0.0, 2 * face_count)
    vertices, faces = simplify_mesh(refined, round(0.8 * face_count))
    return Mesh(vertices * size, faces)


def cut_mesh(mesh: Mesh, points: np.ndarray, cut: str | None, rng: np.random.Generator) -> tuple[Mesh, np.ndarray]:
    """Removes the part beyond a random plane or within random balls. Also marks the `points` that remain."""
    if cut is None:
        return mesh, np.ones(len(points), bool)
    centroids, areas = compute_face_centroids(mesh), compute_face_areas(*mesh)
    direction, centres = rng.normal(size=3), rng.choice(centroids, HOLE_COUNT, p=areas / areas.sum())
    face_keys, point_keys = (
        positions @ direction if cut == "plane" else cdist(positions, centres).min(axis=1)
        for positions in (centroids, points)
    )
    threshold = np.quantile(face_keys, REMOVED_AREA_FRACTION, weights=areas, method="inverted_cdf")
    return remove_unreferenced_vertices(Mesh(mesh.vertices, mesh.faces[face_keys > threshold])), point_keys > threshold


def measure_cpu_seconds(*arguments: object) -> float:
    """Runs `meshmae`. Its workers' fork server outlives it, so this process adopts and waits for that too."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    subprocess.run([sys.executable, "-m", "meshmae_jax.cli", *map(str, arguments)], check=True)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()
