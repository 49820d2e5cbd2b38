"""One call of a command over many mesh files: its inputs, their output names, its tables and its failures."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath
from tqdm import tqdm

from meshmae_preprocess.dataset.discovery import find_input_files
from meshmae_preprocess.errors import InputError, escape_filename, format_count, format_error, logger
from meshmae_preprocess.io import MESH_SUFFIXES
from meshmae_preprocess.output_directory import OutputDirectory
from meshmae_preprocess.output_manifest import Inputs, read_manifest, resolve_input_path
from meshmae_preprocess.tables import FAILURES_FILE, FAILURES_HEADER, decode_table, encode_table
from meshmae_preprocess.worker_pool import WorkerFailure

# A mesh file and a label file belong together if they have the same stem.
PAIRED_SUFFIXES = frozenset({*MESH_SUFFIXES, ".seg", ".eseg", ".txt", ".npy", ".json"})


class BatchInput(NamedTuple):
    path: str
    name: str  # in tables and messages
    stem: str  # of its output files


def list_input_meshes(root: epath.Path, output_path: epath.Path) -> list[BatchInput]:
    """Lists the file `root`, or the meshes under it apart from earlier outputs, with names relative to `root`."""
    input_files = find_input_files(root)
    if root.is_dir():
        output_files = {resolve_input_path(output_path / name) for name in read_manifest(output_path)}
        input_files = [file for file in input_files if resolve_input_path(file.path) not in output_files]
    if not input_files:
        raise InputError(f"every mesh in {root} is an earlier output in {output_path}; choose another output directory")
    return [BatchInput(file.path, file.name, os.path.splitext(file.name)[0]) for file in input_files]


def describe_failure(result: object) -> str:
    """Returns the cause if `result`, from a `WorkerPool`, is a failure, and an empty string otherwise."""
    if isinstance(result, WorkerFailure):
        return result.cause
    return format_error(result) if isinstance(result, Exception) else ""


class BatchJob:
    """Reserves every output name on construction, so that a conflict stops the command before any work.

    Args:
        inputs: The files to process. A file that is given twice is processed once.
        output: An open output directory.
        suffixes: Each input's files are its stem followed by one of these.
        table_names: The files that have a row for each input. They keep the rows of earlier calls.
    """

    def __init__(
        self, inputs: Sequence[BatchInput], output: OutputDirectory, suffixes: Sequence[str], table_names: Sequence[str]
    ) -> None:
        self.output = output
        self.failures: dict[str, str] = {}  # from an input's name to the cause
        self.success_count = 0
        self._inputs = _name_uniquely(inputs, output)
        self._names: Inputs = {path: batch_input.name for path, batch_input in self._inputs.items()}
        output.declare_inputs(self._names)
        output.reserve_tables([*table_names, FAILURES_FILE])
        if suffixes:
            self._reserve_stems(suffixes)

    @property
    def paths(self) -> list[str]:
        return [batch_input.path for batch_input in self._inputs.values()]

    def iterate_successes(
        self, results: Iterable[Any], get_failure: Callable[[Any], str] = describe_failure
    ) -> Iterator[tuple[BatchInput, Any]]:
        """Pairs `results`, one for each of `paths`, with their inputs, and lists the failures in failures.tsv."""
        progress = tqdm(results, total=len(self._inputs), unit="mesh", disable=None, leave=False)
        for batch_input, result in zip(self._inputs.values(), progress, strict=True):
            if cause := get_failure(result):
                self.failures[batch_input.name] = cause
            else:
                self.success_count += 1
                yield batch_input, result
        self._write_failures()

    def merge_rows[Row](
        self, table_name: str, rows: Mapping[str, Row], decode: Callable[[bytes], Iterable[Row]]
    ) -> tuple[Inputs, list[Row]]:
        """Merges `rows`, by input name, with the rows that `decode` finds in the earlier table.

        Returns:
            The input of each row, and the rows: first those of other calls' inputs, then this call's in its order.
            An input that failed in this call keeps its earlier row.
        """
        earlier_inputs, merged = self.output.get_row_inputs(table_name), {}
        if earlier_inputs:
            earlier_rows = decode((self.output.path / table_name).read_bytes())
            merged = dict(zip(earlier_inputs, earlier_rows, strict=True))
        names = dict(earlier_inputs)
        for path, name in self._names.items():
            if name in rows:
                merged[path], names[path] = rows[name], name
        if kept_count := len(merged) - len(rows):
            logger.warning(f"{self.output.path / table_name} keeps {format_count(kept_count, 'row')} of earlier calls")
        order = [path for path in merged if path not in self._names] + [path for path in self._names if path in merged]
        return {path: names[path] for path in order}, [merged[path] for path in order]

    def write_table(
        self, table_name: str, header: Sequence[str], rows: Mapping[str, Sequence[str]], sort_column: str = ""
    ) -> None:
        """Writes `rows`, by input name, into a table whose first column is that name. No rows change nothing.

        With a `sort_column`, all rows are in ascending order of its numbers.
        """
        if rows:
            named_rows = {name: [name, *row] for name, row in rows.items()}
            inputs, merged = self.merge_rows(table_name, named_rows, lambda data: decode_table(data, table_name)[1:])
            if sort_column:
                column = header.index(sort_column)
                pairs = sorted(zip(inputs.items(), merged, strict=True), key=lambda pair: float(pair[1][column]))
                inputs, merged = dict(item for item, _ in pairs), [row for _, row in pairs]
            self.output.write(table_name, encode_table([header, *merged], table_name), inputs)

    def write_stem_table(self, table_name: str) -> None:
        """Writes the input and the stem of every result in the directory."""
        if self.success_count:
            results = [record for record in self.output.records.values() if record.stem and record.exclusive]
            rows = {path: (name, record.stem) for record in results for path, name in record.inputs.items()}
            inputs = {path: name for path, (name, _) in rows.items()}
            self.output.write(table_name, encode_table([("file", "stem"), *rows.values()], table_name), inputs)

    def _reserve_stems(self, suffixes: Sequence[str]) -> None:
        preferred_stems = [batch_input.stem for batch_input in self._inputs.values()]
        stems = self.output.reserve_stems(self._names, preferred_stems, suffixes)
        self.output.reject_shadowing(PAIRED_SUFFIXES)
        renamed = []
        for (path, batch_input), stem in zip(self._inputs.items(), stems, strict=True):
            if stem != batch_input.stem:
                self._inputs[path] = batch_input._replace(stem=stem)
                renamed.append(f"{escape_filename(batch_input.path)} is written as {escape_filename(stem)}")
        if renamed:
            others = f", and likewise {format_count(len(renamed) - 1, 'other')}" if len(renamed) > 1 else ""
            logger.warning(f"another input has the same stem, so {renamed[0]}{others}")

    def _write_failures(self) -> None:
        """Keeps an earlier call's failure if that input still exists, and this call did not try it again."""
        inputs, rows = {}, []
        if earlier_inputs := self.output.get_row_inputs(FAILURES_FILE):
            earlier_rows = decode_table((self.output.path / FAILURES_FILE).read_bytes(), FAILURES_FILE)[1:]
            for (path, name), row in zip(earlier_inputs.items(), earlier_rows, strict=True):
                if path not in self._names and epath.Path(path).exists():
                    inputs[path] = name
                    rows.append(row)
        inputs |= {path: name for path, name in self._names.items() if name in self.failures}
        rows += [[name, cause] for name, cause in self.failures.items()]
        if rows or FAILURES_FILE in self.output.records:
            self.output.write(FAILURES_FILE, encode_table([FAILURES_HEADER, *rows], FAILURES_FILE), inputs)


def _name_uniquely(inputs: Sequence[BatchInput], output: OutputDirectory) -> dict[str, BatchInput]:
    """Keys `inputs` by resolved path. That path replaces a name that another input has, in this or an earlier call."""
    paths_by_name = collections.defaultdict(set)
    for record in output.records.values():
        for path, name in record.inputs.items() if record.exclusive else ():
            paths_by_name[name].add(path)
    unique: dict[str, BatchInput] = {}
    for batch_input in inputs:
        path = resolve_input_path(batch_input.path)
        if path not in unique:
            paths_by_name[batch_input.name].add(path)
            is_ambiguous = len(paths_by_name[batch_input.name]) > 1
            unique[path] = batch_input._replace(name=escape_filename(path)) if is_ambiguous else batch_input
    return unique
