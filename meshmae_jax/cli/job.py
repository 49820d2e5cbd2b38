"""What the commands over input meshes have in common: from their arguments to their summary line."""

import argparse
import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from meshmae_preprocess.cli.arguments import report_and_exit
from meshmae_preprocess.cli.batch_job import BatchInput, BatchJob, list_input_meshes
from meshmae_preprocess.errors import escape_filename, format_count
from meshmae_preprocess.output_directory import OutputDirectory

STEMS_FILE = "outputs.csv"

type Stream = Callable[[Iterable[str]], Iterator[Any]]  # a predictor's method that yields an `InferenceResult` for each


@contextlib.contextmanager
def open_job(
    args: argparse.Namespace, command: str, model: str, suffixes: Sequence[str] = (), table_names: Sequence[str] = ()
) -> Iterator[BatchJob]:
    """Yields the job for `args.meshes` and `args.out`, and exits with status 1 afterwards if an input failed.

    `command` and `model` are as for `OutputDirectory`, and `suffixes` and `table_names` as for `BatchJob`.
    """
    output_path = epath.Path(args.out)
    inputs = _list_inputs(args.meshes, output_path)
    with OutputDirectory(output_path, command, model) as output:
        job = BatchJob(inputs, output, suffixes, [*table_names, STEMS_FILE] if suffixes else table_names)
        yield job
        if suffixes:
            job.write_stem_table(STEMS_FILE)
    report_and_exit(f"{format_count(job.success_count, 'mesh', 'meshes')} written to {args.out}", job.failures)


def check_stream(stream: Stream) -> None:
    """Raises the predictor's InputError if its run cannot do this, before an output directory is created."""
    stream([])


def iterate_results(job: BatchJob, stream: Stream) -> Iterator[tuple[BatchInput, Any]]:
    """Yields each input that succeeds, with its `InferenceResult`."""
    return job.iterate_successes(stream(job.paths), operator.attrgetter("failure"))


def _list_inputs(arguments: Sequence[str], output_path: epath.Path) -> list[BatchInput]:
    paths = []
    for root in map(epath.Path, arguments):
        # A missing file is one failure among the others, which its reader reports.
        paths += [found.path for found in list_input_meshes(root, output_path)] if root.exists() else [str(root)]
    return [BatchInput(path, escape_filename(path), epath.Path(path).stem) for path in paths]
