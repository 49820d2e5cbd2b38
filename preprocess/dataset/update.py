"""Brings a dataset up to date with the files in SRC: hash, convert what changed, write the shards, commit."""

import collections
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from meshmae_preprocess.dataset.commit import (
    commit_draft,
    get_draft_directory,
    remove_staging_directory,
    write_description,
)
from meshmae_preprocess.dataset.conversion import ConversionJob, convert_file, describe_published_file
from meshmae_preprocess.dataset.discovery import Discovery, InputFile, group_variants
from meshmae_preprocess.dataset.keys import SourceKeys, compute_source_keys
from meshmae_preprocess.dataset.matching import Match, classify_missing_files, match_files, reject_other_source
from meshmae_preprocess.dataset.metadata import STAGING_DIRECTORY, DatasetMetadata, IndexEntry, compute_fingerprint
from meshmae_preprocess.dataset.published import SOURCE_FILE, PublishedDataset, resolve_location
from meshmae_preprocess.dataset.records import NO_CLASS
from meshmae_preprocess.dataset.runners import Runner
from meshmae_preprocess.dataset.shard_reader import RecordRange
from meshmae_preprocess.dataset.shard_writer import ShardJob, ShardMember, assign_shards, write_shard
from meshmae_preprocess.errors import InputError, format_count, logger, retry_io
from meshmae_preprocess.filesystem import write_atomically
from meshmae_preprocess.tables import write_failures
from meshmae_preprocess.template import TEMPLATE_FILE
from meshmae_preprocess.worker_pool import WorkerFailure


class UpdateReport(NamedTuple):
    entries: list[IndexEntry]  # of the dataset as it now is
    failures: dict[str, str]  # from a file's name to the cause


class PlannedFile(NamedTuple):
    """A file of the updated dataset."""

    entry: IndexEntry  # `label`, `shard` and `first` are not yet set, and `shape` only if it is pinned
    class_name: str | None
    published_records: RecordRange | None  # None if its records are staged


class DatasetUpdate:
    """One run of `patches` or `template`. A new dataset is an update of an empty one.

    Args:
        root: SRC.
        discovery: The files under `root`.
        directory: DST, which the caller has locked.
        published: The dataset in `directory`, if there is one.
        target: The options of this run. Its classes and fingerprint are ignored.
        runner: Runs the per-file and per-shard tasks.
        force: Whether to remove and replace records even if `root` cannot be verified as their source.
    """

    def __init__(
        self,
        root: epath.Path,
        discovery: Discovery,
        directory: epath.Path,
        published: PublishedDataset | None,
        target: DatasetMetadata,
        runner: Runner,
        force: bool,
    ) -> None:
        self._root, self._directory, self._target, self._runner, self._force = root, directory, target, runner, force
        self._published = published or PublishedDataset(directory, target, {}, "", needs_repair=False)
        self._input_files = {input_file.name: input_file for input_file in discovery.input_files}
        self._unavailable = discovery.unavailable
        self._failures = dict(discovery.unavailable)

    def run(self, template_data: bytes | None = None) -> UpdateReport:
        """Updates the dataset. `template_data` is the template.npz of registered meshes."""
        is_resumed = (self._directory / STAGING_DIRECTORY).exists()
        matches, missing_names = self._match_published_entries()
        (self._directory / STAGING_DIRECTORY).mkdir(exist_ok=True)
        if template_data:
            write_atomically(self._directory / STAGING_DIRECTORY / TEMPLATE_FILE, template_data)
        plan = self._convert_files(matches)
        has_success = bool(plan)
        if has_success:
            plan = self._keep_published_entries(self._apply_pins(plan), missing_names)
        self._failures = dict(sorted(self._failures.items()))
        write_failures(self._directory, self._failures)

        entries = list(self._published.entries.values())
        if has_success and self._has_changes(plan):
            entries = self._publish(self._migrate_legacy_entries(plan), template_data)
        elif has_success:
            self._write_side_files(self._directory, template_data, with_source=not self._published.metadata.is_legacy)
        if has_success or not is_resumed:  # a run in which every file fails keeps an interrupted run's work
            remove_staging_directory(self._directory)
        return UpdateReport(entries, self._failures)

    def _match_published_entries(self) -> tuple[dict[str, Match], list[str]]:
        """Returns each file's match, and the names of the entries that stay although discovery does not list them."""
        published = self._published
        if not published.entries:
            return {}, []
        with_legacy = any(not entry.content_key for entry in published.entries.values())
        hash_file = functools.partial(compute_source_keys, settings=self._target.settings, with_legacy=with_legacy)
        results = self._runner.map(hash_file, list(self._input_files.values()), "hashing")
        source_keys = {
            name: SourceKeys(*fields)
            for name, fields in self._record_failures(list(self._input_files), results).items()
        }
        matches, names = match_files(source_keys, published, self._target), set(self._input_files)
        missing = classify_missing_files(self._root, names, self._unavailable, matches, published, self._force)
        if not self._force:
            reject_other_source(self._root, published, matches, names, missing)
        if missing.removed:
            count = format_count(len(missing.removed), "mesh is", "meshes are")
            logger.warning(f"{count} no longer in {self._root}, such as {missing.removed[0]}")
        self._failures |= {name: reason for name, reason in missing.kept.items() if reason}
        published.verify_shards(self._runner)
        return matches, list(missing.kept)

    def _record_failures(self, names: Sequence[str], results: Sequence[Any]) -> dict[str, Any]:
        """Notes the failures among `results`, one for each of `names`, and returns the other results by name."""
        successes = {}
        for name, result in zip(names, results, strict=True):
            if isinstance(result, WorkerFailure):
                self._failures[name] = result.cause
            else:
                successes[name] = result
        return successes

    def _convert_files(self, matches: Mapping[str, Match]) -> dict[str, PlannedFile]:
        """Plans each file that has current records or can be converted, with the split and class from discovery."""
        published = self._published
        matches = {name: match for name, match in matches.items() if match.entry.file not in published.corrupt_files}
        current = {name: match.entry for name, match in matches.items() if match.is_current}
        names = [name for name in self._input_files if name not in current and name not in self._failures]
        jobs = [self._make_conversion_job(self._input_files[name], matches.get(name)) for name in names]
        converted = self._record_failures(names, self._runner.map(convert_file, jobs, "meshes"))
        plan = {}
        for name, input_file in self._input_files.items():
            if name in current or name in converted:
                entry = current.get(name) or IndexEntry(*converted[name])
                records = published.locate_records(entry) if name in current else None
                entry = entry._replace(file=name, split=input_file.split, is_pinned=False)
                plan[name] = PlannedFile(entry, input_file.class_name, records)
        return plan

    def _make_conversion_job(self, input_file: InputFile, match: Match | None) -> ConversionJob:
        """Offers the job the published patches that are most likely its own."""
        published = self._published
        job = ConversionJob(input_file, self._target.settings, str(self._directory))
        entry = match.entry if match else published.entries.get(input_file.name)
        if entry is None or entry.file in published.corrupt_files or published.metadata.settings != job.settings:
            return job
        if not match and not entry.geometry_key:  # nothing shows that this entry of format 1 or 2 has the same geometry
            return job
        return job._replace(
            published_records=published.locate_records(entry), published_geometry_key=entry.geometry_key
        )

    def _apply_pins(self, plan: dict[str, PlannedFile]) -> dict[str, PlannedFile]:
        """Files of format 1 or 2 keep their split, class and shape, and pass the first two to new files beside them."""
        published = self._published
        pinned = {name: entry for name, entry in published.entries.items() if self._is_pinned(entry)}
        by_directory = {_get_parent(name): entry for name, entry in pinned.items()}
        pinned_plan, overridden_names = {}, []
        for name, planned in plan.items():
            pinned_plan[name] = planned
            if stored := pinned.get(name) or by_directory.get(_get_parent(name)):
                entry = planned.entry._replace(split=stored.split, shape=stored.shape, is_pinned=name in pinned)
                pinned_plan[name] = PlannedFile(entry, published.get_class_name(stored), planned.published_records)
                if (planned.entry.split, planned.class_name) != (stored.split, published.get_class_name(stored)):
                    overridden_names.append(name)
        if overridden_names:
            logger.warning(
                f"{format_count(len(overridden_names), 'file keeps', 'files keep')} the split and class that "
                f"{self._directory} stores, such as {overridden_names[0]}; write a new dataset to use the inferred ones"
            )
        return pinned_plan

    def _is_pinned(self, entry: IndexEntry) -> bool:
        return entry.is_pinned or self._published.metadata.is_legacy

    def _keep_published_entries(self, plan: dict[str, PlannedFile], missing_names: list[str]) -> dict[str, PlannedFile]:
        """Adds the published entries whose files failed or cannot be checked."""
        published = self._published
        ordered_names = [*self._input_files, *missing_names]
        kept_names = [
            name
            for name in ordered_names
            if name not in plan and name in published.entries and name not in published.corrupt_files
        ]
        if not kept_names:
            return plan
        count = format_count(len(kept_names), "published mesh", "published meshes")
        if not published.metadata.has_same_options(self._target):
            if self._force:
                return plan
            cause = self._failures.get(kept_names[0], "discovery skips it")
            raise InputError(
                f"{self._directory} is unchanged, because {count} cannot be converted with the new options, such as "
                f"{kept_names[0]} ({cause}); fix that, or pass --force to remove such records"
            )
        logger.warning(f"kept the records of {count} that this run did not read, such as {kept_names[0]}")
        plan = dict(plan)
        for name in kept_names:
            entry = published.entries[name]._replace(is_pinned=self._is_pinned(published.entries[name]))
            plan[name] = PlannedFile(entry, published.get_class_name(entry), published.locate_records(entry))
        return {name: plan[name] for name in ordered_names if name in plan}

    def _has_changes(self, plan: Mapping[str, PlannedFile]) -> bool:
        published, stored = self._published, self._published.metadata
        if published.needs_repair or stored.has_features != self._target.has_features:
            return True
        planned_files = {name: (file.entry.key, file.entry.split, file.class_name) for name, file in plan.items()}
        published_files = {
            name: (entry.key, entry.split, published.get_class_name(entry)) for name, entry in published.entries.items()
        }
        return planned_files != published_files or not stored.has_same_options(self._target)

    def _migrate_legacy_entries(self, plan: Mapping[str, PlannedFile]) -> list[PlannedFile]:
        """Gives the entries of format 1 or 2 their keys and descriptors. Their records are copied as they are."""
        names = [
            name
            for name, planned in plan.items()
            if not planned.entry.content_key and name in self._input_files and name not in self._failures
        ]
        settings, directory = self._target.settings, str(self._directory)
        jobs = [
            ConversionJob(self._input_files[name], settings, directory, plan[name].published_records) for name in names
        ]
        migrated = dict(plan)
        for name, result in zip(names, self._runner.map(describe_published_file, jobs, "migrating"), strict=True):
            if not isinstance(result, WorkerFailure):  # otherwise the entry keeps its old key
                described = IndexEntry(*result)
                fields = ("key", "content_key", "geometry_key", "descriptor", "signature")
                entry = plan[name].entry._replace(**{field: getattr(described, field) for field in fields})
                migrated[name] = plan[name]._replace(entry=entry)
        return list(migrated.values())

    def _publish(self, plan: Sequence[PlannedFile], template_data: bytes | None) -> list[IndexEntry]:
        classes = sorted({planned.class_name for planned in plan if planned.class_name is not None})
        labels: dict[str | None, int] = {None: NO_CLASS, **{name: label for label, name in enumerate(classes)}}
        entries = [planned.entry._replace(label=labels[planned.class_name]) for planned in plan]
        entries = assign_shards(_assign_shapes(entries), self._target.is_registered)
        metadata = self._target._replace(
            classes=classes,
            face_classes=sorted({value for entry in entries for value in entry.face_classes}),
            fingerprint=compute_fingerprint(entries, self._target),
        )
        draft_directory = get_draft_directory(self._directory)
        draft_directory.rmtree(missing_ok=True)
        draft_directory.mkdir()
        members = collections.defaultdict(list)
        for entry, planned in zip(entries, plan, strict=True):
            members[entry.shard].append(ShardMember(entry, planned.published_records))
        jobs = [
            ShardJob(str(draft_directory / name), members[name], metadata, str(self._directory)) for name in members
        ]
        for result in self._runner.map(write_shard, jobs, "shards"):
            if isinstance(result, WorkerFailure):
                raise OSError(f"a shard could not be written: {result.cause}")
        retry_io(lambda: write_description(draft_directory, entries, metadata))
        self._write_side_files(draft_directory, template_data, with_source=True)
        commit_draft(self._directory)
        return entries

    def _write_side_files(self, directory: epath.Path, template_data: bytes | None, with_source: bool) -> None:
        """Writes the template and the location of SRC, which no record depends on."""
        if template_data:
            write_atomically(directory / TEMPLATE_FILE, template_data)
        if with_source:
            write_atomically(directory / SOURCE_FILE, os.fsencode(resolve_location(self._root)))


def _get_parent(name: str) -> str:
    return name.rpartition("/")[0]


def _assign_shapes(entries: Sequence[IndexEntry]) -> list[IndexEntry]:
    """Sets `shape`, which is equal for the already remeshed files that are variants of one mesh."""
    # An entry without a content key has a signature of format 1 or 2, which is not comparable.
    signatures = [entry.signature if entry.content_key else [] for entry in entries]
    first_files = group_variants([entry.file for entry in entries], signatures)
    pinned_shapes = {entry.file: entry.shape for entry in entries if entry.is_pinned}
    return [
        entry if entry.is_pinned else entry._replace(shape=pinned_shapes.get(first_file, first_file))
        for entry, first_file in zip(entries, first_files, strict=True)
    ]
