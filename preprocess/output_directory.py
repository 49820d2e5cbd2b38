"""The one writer of every command's outputs. It replaces only its own unmodified output for the same input."""

import collections
import contextlib
import hashlib
import itertools
import os
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence

from etils import epath

from meshmae_preprocess.errors import InputError, format_count, logger
from meshmae_preprocess.filesystem import attribute_errors_to, is_bucket, list_directory, lock_directory
from meshmae_preprocess.output_manifest import (
    MANIFEST_FILE,
    STAGING_DIRECTORY,
    Inputs,
    Manifest,
    OutputRecord,
    is_unmodified,
    read_manifest,
    resolve_input_path,
    write_journal_entry,
    write_manifest,
)
from meshmae_preprocess.tables import FAILURES_FILE

ADVICE = "choose another output directory"


def list_generated_files(directory: epath.Path) -> set[str]:
    """Returns the names of the files that a model wrote into `directory` and that nobody has modified since."""
    manifest = read_manifest(directory)
    return {name for name, record in manifest.items() if record.model and is_unmodified(directory / name, record)}


class OutputDirectory:
    """A locked directory, with a manifest of what was written into it. Use it as a context manager.

    A command first declares its inputs and reserves every name that it may write, which raises an InputError for any
    conflict. Then it writes each file atomically. A *result* is the set of files with one stem, and a *table* has one
    row for each input.

    Args:
        path: The directory, which is created if necessary.
        command: What writes the files. A directory contains the outputs of one command.
        model: The fingerprint of the weights, if any. Another model's outputs are either all replaced, or block this.
        exclusive: False for a file that the user names, which may lie among the outputs of other commands.
    """

    def __init__(self, path: epath.Path, command: str, model: str = "", exclusive: bool = True) -> None:
        self.path = path
        self._template = OutputRecord(command, model, inputs={}, stem="", exclusive=exclusive)
        self._staging_directory = path / STAGING_DIRECTORY
        self._manifest: Manifest = {}
        self._reserved: Manifest = {}
        self._outdated_names: list[str] = []  # another model's outputs, which the first result removes
        self._names_by_stem: dict[str, list[str]] = collections.defaultdict(list)  # of this command's earlier results
        self._input_paths: set[str] = set()
        self._write_count = 0

    def __enter__(self) -> "OutputDirectory":
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; {ADVICE}")
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            stack.enter_context(lock_directory(self.path, blocking=not self._template.exclusive))
            self._manifest = read_manifest(self.path)
            self._reject_other_commands()
            if self._staging_directory.exists():  # A command was killed.
                self._merge_journal()
            with attribute_errors_to(self.path):
                self._staging_directory.mkdir(exist_ok=True)
            self._lock = stack.pop_all()
        for name, record in self._manifest.items():
            if record.stem and record.command == self._template.command:
                self._names_by_stem[record.stem].append(name)
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            if not self._write_count:
                self._remove_staging_directory()
                return
            if exception_type is not None:  # The exception may have come between a rename and its bookkeeping.
                self._manifest = read_manifest(self.path)
            self._merge_journal()

    @property
    def records(self) -> Manifest:
        """The records of the existing files, by name."""
        return self._manifest

    def declare_inputs(self, inputs: Inputs) -> None:
        """Protects this call's `inputs`, and rejects another model's outputs unless the call replaces all of them."""
        self._input_paths = set(inputs)
        outdated = {name: record for name, record in self._manifest.items() if self._is_outdated(record)}
        earlier = {path: shown for record in outdated.values() for path, shown in record.inputs.items()}
        uncovered = [shown for path, shown in earlier.items() if path not in inputs or not epath.Path(path).exists()]
        if uncovered:
            raise InputError(
                f"{self.path} contains another model's results for {format_count(len(uncovered), 'input')} that this "
                f"call would not replace, such as {uncovered[0]}; {ADVICE}, or delete them"
            )
        for name in outdated:
            self._reject_input(name)
        self._outdated_names = list(outdated)

    def reserve_result(self, stem: str, names: Iterable[str], inputs: Inputs) -> None:
        """Reserves `names` for one result. Writing any of them removes the earlier result's other files."""
        for name in names:
            self._reject_input(name)
            record = self._manifest.get(name)
            if record is not None and list(record.inputs) != list(inputs):
                source = " and ".join(record.inputs.values())
                raise InputError(f"{self.path / name} is the result for {source}; {ADVICE}, or delete that file")
            self._reserve(name, self._template._replace(inputs=inputs, stem=stem))

    def reserve_stems(self, inputs: Inputs, preferred_stems: Sequence[str], suffixes: Sequence[str]) -> list[str]:
        """Reserves `stem + suffix` for each input and suffix, and returns the stems.

        An input keeps its stem from an earlier call. A stem that belongs to another input, in any letter case, gets
        `-2`, `-3` and so on.
        """
        results = [record for record in self._manifest.values() if record.stem and record.exclusive]
        stems = {path: record.stem for record in results for path in record.inputs}
        used_stems = {_fold_case(stem) for stem in stems.values()}
        unnumbered_stems = {_fold_case(stem) for stem in preferred_stems}
        numbers: dict[str, Iterator[int]] = collections.defaultdict(lambda: itertools.count(2))
        for (path, shown), preferred in zip(inputs.items(), preferred_stems, strict=True):
            if path not in stems:
                stem = preferred
                while _fold_case(stem) in used_stems or (stem != preferred and _fold_case(stem) in unnumbered_stems):
                    stem = f"{preferred}-{next(numbers[_fold_case(preferred)])}"
                used_stems.add(_fold_case(stem))
                stems[path] = stem
            self.reserve_result(stems[path], [stems[path] + suffix for suffix in suffixes], {path: shown})
        return [stems[path] for path in inputs]

    def reserve_tables(self, names: Iterable[str]) -> None:
        for name in names:
            # A list of failures is no result, so it does not reserve the directory for this command.
            self._reserve(name, self._template._replace(exclusive=name != FAILURES_FILE))

    def reject_shadowing(self, paired_suffixes: Collection[str]) -> None:
        """Rejects a new result file that has the stem of a user's file other than its own input.

        Programs pair a mesh with its labels by stem, so this applies if both files have one of `paired_suffixes`.
        """
        user_files: dict[str, dict[str, list[str]]] = {}  # by parent directory and stem
        is_beside_input = False
        for name, record in self._reserved.items():
            parent, file_name = os.path.split(name)
            stem, suffix = os.path.splitext(_fold_case(file_name))
            if not record.stem or name in self._manifest or suffix not in paired_suffixes:
                continue
            if parent not in user_files:
                user_files[parent] = self._list_user_files(parent, paired_suffixes)
            for path in user_files[parent].get(stem, ()):
                if resolve_input_path(path) not in record.inputs:
                    raise InputError(f"the output {self.path / name} would appear to belong to {path}; {ADVICE}")
                is_beside_input = True
        if is_beside_input and self._template.model:
            logger.warning(
                f"the predictions will lie beside their inputs; {self.path / MANIFEST_FILE} keeps them out of "
                "training until you edit them, so copy it whenever you copy them"
            )

    def get_row_inputs(self, name: str) -> Inputs:
        """Returns the input of each row of an earlier table, unless another model wrote it."""
        record = self._manifest.get(name)
        return {} if record is None or self._is_outdated(record) else record.inputs

    def write(self, name: str, data: bytes | Iterable[bytes | memoryview], row_inputs: Inputs | None = None) -> None:
        """Atomically writes a reserved file, from bytes or from chunks. A table needs its `row_inputs`."""
        path, temporary_path, digest = self.path / name, self._staging_directory / "file.partial", hashlib.sha256()
        record = self._reserved[name]
        with attribute_errors_to(path), temporary_path.open("wb") as file:
            for chunk in [data] if isinstance(data, bytes) else data:
                digest.update(chunk)
                file.write(chunk)
        record = record._replace(inputs=record.inputs if row_inputs is None else row_inputs, sha256=digest.hexdigest())

        self._check_replaceable(name)  # The user may have created or edited the file since it was reserved.
        self._write_count += 1
        with attribute_errors_to(path):
            write_journal_entry(self.path, self._write_count, name, record)
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.replace(path)
        self._manifest[name] = record
        if name != FAILURES_FILE:
            self._remove_superseded_files(name, record)

    def _remove(self, name: str) -> None:
        """Removes an earlier output. One that the user has modified stays, and is the user's from then on."""
        record = self._manifest.pop(name, None)
        if record is not None and is_unmodified(self.path / name, record):
            (self.path / name).unlink()

    def _remove_superseded_files(self, written_name: str, record: OutputRecord) -> None:
        if self._outdated_names:
            logger.warning(f"replacing another model's results in {self.path}")
        superseded, self._outdated_names = self._outdated_names, []
        for name in self._names_by_stem.pop(record.stem, ()):
            earlier = self._manifest.get(name)
            if earlier is not None and earlier.inputs.keys() == record.inputs.keys():
                superseded.append(name)
        for name in superseded:
            if name != written_name:
                self._remove(name)

    def _is_outdated(self, record: OutputRecord) -> bool:
        return self._template.exclusive and record.exclusive and record.model != self._template.model

    def _reject_other_commands(self) -> None:
        commands = {record.command for record in self._manifest.values() if record.exclusive}
        if self._template.exclusive and (others := commands - {self._template.command}):
            raise InputError(
                f"{self.path} contains the outputs of `{min(others)}`, and this is `{self._template.command}`; "
                f"{ADVICE}, or delete them"
            )

    def _reject_input(self, name: str) -> None:
        if resolve_input_path(self.path / name) in self._input_paths:
            raise InputError(f"the output {self.path / name} would overwrite an input; {ADVICE}")

    def _reserve(self, name: str, record: OutputRecord) -> None:
        earlier = self._manifest.get(name)
        if earlier is not None and earlier.stem and earlier.command != record.command:
            raise InputError(f"{self.path / name} is an output of `{earlier.command}`; {ADVICE}, or delete that file")
        if name in self._reserved:
            raise InputError(f"two outputs would have the name {self.path / name}; rename one of their inputs")
        self._check_replaceable(name)
        self._reserved[name] = record

    def _check_replaceable(self, name: str) -> None:
        path, record = self.path / name, self._manifest.get(name)
        if not _is_name_taken(path):
            return
        if record is None or not is_unmodified(path, record):
            cause = "is not a recorded output" if record is None else "was modified after it was written"
            raise InputError(f"this would overwrite {path}, which {cause}; {ADVICE}, or move that file")

    def _list_user_files(self, parent: str, suffixes: Collection[str]) -> dict[str, list[str]]:
        directory, paths_by_stem = self.path / parent, collections.defaultdict(list)
        for path in list_directory(directory) if directory.exists() else ():
            if path.suffix.lower() in suffixes and os.path.join(parent, path.name) not in self._manifest:
                paths_by_stem[_fold_case(path.stem)].append(str(path))
        return paths_by_stem

    def _merge_journal(self) -> None:
        write_manifest(self.path, self._manifest)
        self._remove_staging_directory()

    def _remove_staging_directory(self) -> None:
        if self._staging_directory.exists():  # A bucket has no empty directories.
            self._staging_directory.rmtree()


def _is_name_taken(path: epath.Path) -> bool:
    """Counts a dangling link, and raises an OSError for a name that is too long or lies under a file."""
    if is_bucket(path):
        return path.exists()
    try:
        os.lstat(path)
    except FileNotFoundError:
        return False
    return True


def _fold_case(name: str) -> str:
    """Returns a key that is equal for names that some file systems treat as one."""
    return unicodedata.normalize("NFC", name).casefold()
