"""Runs the per-file and per-shard tasks on Apache Beam. Its workers must see SRC and DST."""

import itertools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from etils import epath

from meshmae_preprocess.dataset.metadata import STAGING_DIRECTORY
from meshmae_preprocess.dataset.runners import convert_to_failure
from meshmae_preprocess.errors import InputError, retry_io
from meshmae_preprocess.filesystem import write_atomically
from meshmae_preprocess.worker_pool import WorkerFailure

try:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions
except ImportError as error:
    raise InputError("--runner beam needs the `beam` extra: pip install 'meshmae-jax[beam]'") from error

# This one opens no socket. DirectRunner downloads a program, and FnApiRunner listens on every network interface.
DEFAULT_BEAM_RUNNER = "BundleBasedDirectRunner"
MAX_TASK_GROUPS = 4096  # the driver reads one result file for each group


class BeamRunner:
    """Runs each call of `map` as a Beam pipeline. Results come back as files in the dataset's staging directory."""

    def __init__(self, pipeline_options: Sequence[str], dataset_directory: epath.Path) -> None:
        self._pipeline_options = list(pipeline_options)
        self._result_directory = dataset_directory / STAGING_DIRECTORY / "results"

    def map(self, function: Callable[[Any], Any], items: Sequence[Any], description: str) -> list[Any]:
        if not items:
            return []
        self._result_directory.mkdir(parents=True, exist_ok=True)
        groups = list(itertools.batched(items, math.ceil(len(items) / MAX_TASK_GROUPS)))
        result_paths = [str(self._result_directory / f"{index}.json") for index in range(len(groups))]
        options = PipelineOptions(self._pipeline_options)
        with beam.Pipeline(options.get_all_options().get("runner") or DEFAULT_BEAM_RUNNER, options=options) as pipeline:
            tasks = pipeline | beam.Create(list(zip(groups, result_paths, strict=True))).with_output_types(Any)
            _ = tasks | description >> beam.Map(lambda task: _run_tasks(function, *task))
        results = [result for path in result_paths for result in json.loads(retry_io(epath.Path(path).read_bytes))]
        self._result_directory.rmtree()
        return [WorkerFailure(result["cause"]) if "cause" in result else result["value"] for result in results]


def _run_tasks(function: Callable[[Any], Any], items: Sequence[Any], result_path: str) -> None:
    results = []
    for item in items:
        try:
            results.append({"value": function(item)})
        except Exception as error:
            results.append(convert_to_failure(error)._asdict())
    retry_io(lambda: write_atomically(epath.Path(result_path), json.dumps(results).encode()))
