"""The `remesh` command: meshes with subdivision connectivity, in the face order that SubdivNet and MeshMAE read."""

import functools
from collections.abc import Sequence

from etils import epath

from meshmae_preprocess.cli.batch_job import BatchInput, BatchJob, describe_failure, list_input_meshes
from meshmae_preprocess.errors import escape_filename
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.io.write import encode_mesh
from meshmae_preprocess.output_directory import OutputDirectory
from meshmae_preprocess.output_manifest import resolve_input_path
from meshmae_preprocess.remesh.precompilation import start_precompilation
from meshmae_preprocess.remesh.remesher import generate_variants
from meshmae_preprocess.settings import Settings
from meshmae_preprocess.worker_pool import WorkerPool

COMMAND = "remesh"


def remesh_files(
    input_path: epath.Path, output_path: epath.Path, settings: Settings, pool: WorkerPool
) -> tuple[int, dict[str, str]]:
    """Writes `settings.variants` remeshings of each mesh at `input_path`, which is a file or a directory.

    `output_path` is a directory or, for one mesh, an .obj or .ply file. Returns the number of meshes that were
    remeshed, and the cause of each failure by input name.
    """
    start_precompilation(pool)
    is_mesh_path = output_path.suffix.lower() in (".obj", ".ply") and not output_path.is_dir()
    inputs = list_input_meshes(input_path, output_path.parent if is_mesh_path else output_path)
    variant_tags = [f"-{variant:03}" for variant in range(settings.variants)] if settings.variants > 1 else [""]
    if is_mesh_path and len(inputs) == 1:
        cause = _remesh_to_file(inputs[0], output_path, variant_tags, settings, pool)
        return (0, {inputs[0].name: cause}) if cause else (1, {})

    suffixes = [f"{tag}.obj" for tag in variant_tags]
    with OutputDirectory(output_path, COMMAND) as output:
        job = BatchJob(inputs, output, suffixes, table_names=())
        results = pool.map(functools.partial(_encode_variants, settings=settings, suffix=".obj"), job.paths)
        for batch_input, variants in job.iterate_successes(results):
            for suffix, data in zip(suffixes, variants, strict=False):
                output.write(batch_input.stem + suffix, data)
    return job.success_count, job.failures


def _remesh_to_file(
    batch_input: BatchInput, path: epath.Path, variant_tags: Sequence[str], settings: Settings, pool: WorkerPool
) -> str:
    """Returns the cause of a failure. The directory is unlocked during the remeshing, so calls can run in parallel."""
    names = [path.stem + tag + path.suffix for tag in variant_tags]
    inputs = {resolve_input_path(batch_input.path): batch_input.path}

    def write_variants(variants: Sequence[bytes]) -> None:
        with OutputDirectory(path.parent, COMMAND, exclusive=False) as output:
            output.declare_inputs(inputs)
            output.reserve_result(path.name, names, inputs)
            for name, data in zip(names, variants, strict=False):
                output.write(name, data)

    write_variants([])  # This reports a conflict before the work starts.
    [result] = pool.map(functools.partial(_encode_variants, settings=settings, suffix=path.suffix), [batch_input.path])
    if not (cause := describe_failure(result)):
        write_variants(result)
    return cause


def _encode_variants(path: str, settings: Settings, suffix: str) -> list[bytes]:
    """Returns the contents of each variant's file. A mesh that already has patches has only one variant."""
    file = read_mesh_file(path)
    variants = generate_variants(file.mesh, settings, name=escape_filename(path))
    return [encode_mesh(patches.stored_mesh, suffix, space=file.space) for patches in variants]
