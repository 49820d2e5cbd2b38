"""The `show-patches` command, which needs no model and does not import JAX."""

import argparse
import functools

from meshmae_jax.cli.job import open_job
from meshmae_jax.visualization.figures import encode_png, render_patches
from meshmae_preprocess.cli.arguments import make_settings
from meshmae_preprocess.errors import escape_filename
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.remesh.precompilation import start_precompilation
from meshmae_preprocess.remesh.remesher import generate_variants
from meshmae_preprocess.settings import Settings
from meshmae_preprocess.worker_pool import WorkerPool


def show_patches(args: argparse.Namespace, pool: WorkerPool) -> None:
    start_precompilation(pool)
    draw_patches = functools.partial(_draw_patches, settings=make_settings(args.base_faces), up_axis=args.up)
    with open_job(args, args.command, model="", suffixes=[".png"]) as job:
        for batch_input, image in job.iterate_successes(pool.map(draw_patches, job.paths)):
            job.output.write(f"{batch_input.stem}.png", image)


def _draw_patches(path: str, settings: Settings, up_axis: str) -> bytes:
    mesh = read_mesh_file(path).mesh
    patches = next(generate_variants(mesh, settings, name=escape_filename(path)))
    return encode_png(render_patches(mesh, patches, up_axis))
