"""The `morphometrics` command: a shape model's component scores and main modes, and Procrustes coordinates."""

import argparse

import numpy as np
from jaxtyping import Float
from PIL import Image

from meshmae_jax.cli.job import iterate_results, open_job
from meshmae_jax.inference.predictor import Predictor
from meshmae_jax.inference.registered_predictor import require_shape_model
from meshmae_jax.visualization.colors import apply_colormap
from meshmae_jax.visualization.figures import Panel, encode_png, make_colored_scene, make_plain_scene, render_grid
from meshmae_preprocess.geometry.mesh import Indices, Mesh
from meshmae_preprocess.geometry.procrustes import fit_similarity
from meshmae_preprocess.tables import encode_table
from meshmae_preprocess.template import Template

SCORES_FILE, PROCRUSTES_FILE, COMPONENTS_FILE, MODES_FILE = (
    "scores.csv",
    "procrustes.csv",
    "components.csv",
    "modes.png",
)
MAX_EXPORTED_VERTICES = 5400  # so that their coordinates fit in a spreadsheet's 16,384 columns
MODE_COUNT, MODE_EXTENT = 4, 3  # the extent is in standard deviations


def write_morphometrics(args: argparse.Namespace, predictor: Predictor) -> None:
    model = require_shape_model(predictor, args.command)
    mean, components = model.compute_linear_model()
    deviations = np.linalg.norm(components, axis=(0, 1))
    directions = components.reshape(-1, len(deviations)) / deviations
    names = [f"PC{index + 1}" for index in range(len(deviations))]
    vertex_indices = select_vertices(model.spec.template)
    reference = mean.vertices[vertex_indices] - mean.vertices[vertex_indices].mean(axis=0)
    reference /= np.linalg.norm(reference)

    table_names = SCORES_FILE, PROCRUSTES_FILE, COMPONENTS_FILE, MODES_FILE
    with open_job(args, args.command, model.fingerprint, table_names=table_names) as job:
        score_rows, procrustes_rows = {}, {}
        for batch_input, result in iterate_results(job, model.stream_aligned_positions):
            points = result.file.mesh.vertices[vertex_indices]
            transform, scores = fit_similarity(points, reference), (result.value - mean.vertices).ravel() @ directions
            score_rows[batch_input.name] = _format_numbers(np.append(1 / transform.scale, scores))
            procrustes_rows[batch_input.name] = _format_numbers(transform.apply(points).ravel())
        if not score_rows:
            return
        job.write_table(SCORES_FILE, ["file", "centroid_size", *names], score_rows)
        header = ["file", *(f"{index}.{axis}" for index in vertex_indices for axis in "xyz")]
        job.write_table(PROCRUSTES_FILE, header, procrustes_rows)
        fractions = deviations**2 / np.sum(deviations**2)
        rows = zip(names, _format_numbers(deviations), _format_numbers(fractions), strict=True)
        job.output.write(
            COMPONENTS_FILE, encode_table([("component", "std", "variance_fraction"), *rows], COMPONENTS_FILE)
        )
        job.output.write(MODES_FILE, encode_png(render_modes(mean, components, fractions, args.up)))


def select_vertices(template: Template) -> Indices:
    """Returns the vertices of the finest pooling level that has at most MAX_EXPORTED_VERTICES, or of the coarsest."""
    indices = np.arange(len(template.vertices))
    for pooling in template.poolings:
        if len(indices) > MAX_EXPORTED_VERTICES:
            indices = indices[pooling.kept]
    return indices


def render_modes(
    mean: Mesh,
    components: Float[np.ndarray, "vertices 3 components"],
    variance_fractions: Float[np.ndarray, " components"],
    up_axis: str,
) -> Image.Image:
    """Renders a row for each main mode: both of its extremes, and between them how far it moves each vertex."""
    panels = []
    for index, fraction in enumerate(variance_fractions[:MODE_COUNT]):
        offsets = MODE_EXTENT * components[..., index]
        distances = np.linalg.norm(offsets, axis=1)
        low, high = (make_plain_scene(Mesh(mean.vertices + sign * offsets, mean.faces)) for sign in (-1, 1))
        caption = f"PC{index + 1}, {fraction:.0%}: dark red moves {distances.max():.3g}"
        panels += [
            Panel(f"-{MODE_EXTENT} SD", low),
            Panel(caption, make_colored_scene(mean, apply_colormap(distances / distances.max()))),
            Panel(f"+{MODE_EXTENT} SD", high),
        ]
    return render_grid(panels, up_axis, column_count=3)


def _format_numbers(values: Float[np.ndarray, " values"]) -> list[str]:
    return [f"{value:.7g}" for value in values.tolist()]
