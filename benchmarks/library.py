"""Measures search, the page of `explore`, and the detection of duplicates. Times are CPU seconds.

python benchmarks/library.py index
python benchmarks/library.py page MESH_DIRECTORY         needs Chromium
python benchmarks/library.py duplicates MESH_DIRECTORY   needs `pip install fast-simplification`
"""

import argparse
import csv
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time

import numpy as np
from etils import epath

from meshmae_jax.evaluation.shape_index import ShapeIndex
from meshmae_jax.visualization.explorer import Library, make_category_coloring, render_page
from meshmae_jax.visualization.figures import encode_thumbnail
from meshmae_preprocess import Mesh, read_mesh
from meshmae_preprocess.dataset.discovery import find_input_files
from meshmae_preprocess.geometry.closest_point import build_aabb_tree, compute_surface_distances
from meshmae_preprocess.geometry.sampling import interpolate_positions, sample_faces
from meshmae_preprocess.geometry.topology import compute_face_areas

INDEX_SIZE, PAGE_SIZE, WIDTH, REPEATS = 100_000, 10_000, 192, 10
THUMBNAIL_COUNT = 100  # distinct ones on the page
MAX_DECIMATION_ERROR = 0.05  # in radii; beyond it, a decimator has usually deleted parts


def measure_index() -> None:
    embeddings = np.random.default_rng(0).standard_normal((INDEX_SIZE, WIDTH), np.float32)
    index, start = ShapeIndex(embeddings), time.process_time()
    for row in range(REPEATS):
        index.find_neighbors(embeddings[row : row + 1], 10)
    print(f"a query among {INDEX_SIZE:,} embeddings: {(time.process_time() - start) / REPEATS:.3f} s")


def measure_page(paths: list[str]) -> None:
    """The page has real thumbnails, and random positions and neighbors."""
    from playwright.sync_api import sync_playwright

    rng = np.random.default_rng(0)
    thumbnails = [encode_thumbnail(read_mesh(path), "y") for path in rng.choice(paths, THUMBNAIL_COUNT).tolist()]
    library = Library(
        thumbnails * (PAGE_SIZE // THUMBNAIL_COUNT),
        [10_000] * PAGE_SIZE,
        rng.normal(size=(PAGE_SIZE, 2)),
        rng.integers(PAGE_SIZE, size=(PAGE_SIZE, 12)),
        rng.random((PAGE_SIZE, 12)),
        [[row, row + 1] for row in range(0, 2000, 2)],
        list(range(100)),
    )
    directories = [f"directory_{row % 30}" for row in range(PAGE_SIZE)]
    names = [f"{directory}/mesh_{row}.stl" for row, directory in enumerate(directories)]
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        path = pathlib.Path(directory, "index.html")
        path.write_text(render_page("library", names, library, [make_category_coloring("directory", directories)]))
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable")

        def read_cpu_time() -> float:
            """Returns the CPU time of the page's process, once it has drawn."""
            page.evaluate("new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve, 1000)))")
            return next(
                m["value"] for m in session.send("Performance.getMetrics")["metrics"] if m["name"] == "ProcessTime"
            )

        page.goto(path.as_uri(), timeout=0)
        page.wait_for_selector("#tiles img", timeout=0)
        print(f"{PAGE_SIZE:,} shapes: {path.stat().st_size / 1e6:.1f} MB, opens in {read_cpu_time():.2f} s")
        for name, action in {
            "click": lambda: page.mouse.click(500, 380),
            "zoom step": lambda: page.mouse.wheel(0, -200),
            "duplicates tab": lambda: page.click("#duplicates"),
        }.items():
            start = read_cpu_time()
            action()
            print(f"{name}: {read_cpu_time() - start:.2f} s")


def measure_decimation_error(original: Mesh, decimated: Mesh) -> float:
    """Returns the larger root-mean-square distance between two surfaces in one pose, in radii of the original."""
    meshes = original, decimated
    points = [interpolate_positions(mesh, *sample_faces(compute_face_areas(*mesh), 1024)) for mesh in meshes]
    distances = map(compute_surface_distances, (build_aabb_tree(*mesh) for mesh in meshes), reversed(points))
    return float(np.sqrt(max(np.square(values).mean() for values in distances) / points[0].var(axis=0).sum()))


def measure_duplicates(paths: list[str]) -> None:
    """Adds a copy of each mesh, rotated, rescaled, decimated to a third and saved as STL, and runs `explore`."""
    import fast_simplification
    import trimesh
    from scipy.spatial.transform import Rotation

    rng, count, errors = np.random.default_rng(0), len(paths), []
    with tempfile.TemporaryDirectory() as directory:
        library, output = pathlib.Path(directory, "library"), pathlib.Path(directory, "output")
        library.mkdir()
        for index, path in enumerate(paths):
            shutil.copy(path, library / f"{index}{pathlib.Path(path).suffix}")
            mesh = trimesh.Trimesh(*read_mesh(path))
            vertices, faces = fast_simplification.simplify(mesh.vertices, mesh.faces, 2 / 3)
            errors.append(measure_decimation_error(read_mesh(path), Mesh(vertices, faces.astype(np.int32))))
            vertices = vertices @ Rotation.random(rng=rng).as_matrix() * 10 ** rng.uniform(-1, 1)
            trimesh.Trimesh(vertices, faces, process=False).export(library / f"{count + index}.stl")
        subprocess.run([sys.executable, "-m", "meshmae_jax.cli", "explore", "builtin:tiny", library, "--out", output])
        groups = np.arange(2 * count)  # a file without duplicates is a group of its own
        for row in csv.DictReader((output / "duplicates.csv").read_text().splitlines()):
            groups[int(pathlib.Path(row["file"]).stem)] = 2 * count + int(row["group"])
    is_found, is_intact = groups[:count] == groups[count:], np.array(errors) <= MAX_DECIMATION_ERROR
    sizes = np.bincount(groups)
    pair_count = (sizes * (sizes - 1) // 2).sum()
    print(f"found {is_found.sum()} of {count}; {pair_count - is_found.sum()} of {pair_count} pairs are other meshes")
    print(f"within {MAX_DECIMATION_ERROR} radii: found {is_found[is_intact].sum()} of {is_intact.sum()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=("index", "page", "duplicates"))
    parser.add_argument("mesh_directory", type=epath.Path, nargs="?", default=".")
    args = parser.parse_args()
    if args.measurement == "index":
        measure_index()
    else:
        measure = measure_page if args.measurement == "page" else measure_duplicates
        measure([input_file.path for input_file in find_input_files(args.mesh_directory)])


if __name__ == "__main__":
    main()
