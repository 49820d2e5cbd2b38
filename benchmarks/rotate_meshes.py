"""Copies a directory of meshes with their `.seg` files, and rotates each mesh at random.

python benchmarks/rotate_meshes.py SRC DST [--axis-aligned] [--only test]
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from meshmae_preprocess import Mesh, read_mesh, write_mesh
from meshmae_preprocess.io import MESH_SUFFIXES

AXIS_ROTATIONS = Rotation.create_group("O").as_matrix().round()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("src", type=Path)
    parser.add_argument("dst", type=Path, help="a new directory")
    parser.add_argument("--axis-aligned", action="store_true", help="draw from the 24 rotations that permute the axes")
    parser.add_argument(
        "--only", metavar="DIRECTORY_NAME", help="leave the meshes outside such directories as they are"
    )
    args, rng = parser.parse_args(), np.random.default_rng(0)
    shutil.copytree(args.src, args.dst)
    for path in sorted(args.dst.rglob("*")):
        if path.suffix in MESH_SUFFIXES and args.only in (None, *path.relative_to(args.dst).parts):
            mesh = read_mesh(path)
            rotation = (
                rng.choice(AXIS_ROTATIONS) if args.axis_aligned else Rotation.from_quat(rng.normal(size=4)).as_matrix()
            )
            path.unlink()
            write_mesh(path.with_suffix(".obj"), Mesh(mesh.vertices @ rotation.T, mesh.faces))


if __name__ == "__main__":
    main()
