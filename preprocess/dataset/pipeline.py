"""Builds or updates the two kinds of dataset: resolves the options, discovers the files, and reports what it found."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from etils import epath

from meshmae_preprocess.dataset.copies import describe_cross_split_copies
from meshmae_preprocess.dataset.discovery import (
    Discovery,
    describe_unseen_labels,
    discover_dataset,
    discover_registered,
)
from meshmae_preprocess.dataset.metadata import FORMAT_VERSION, DatasetMetadata
from meshmae_preprocess.dataset.published import open_dataset_directory
from meshmae_preprocess.dataset.resolution import choose_patch_count
from meshmae_preprocess.dataset.runners import LocalRunner, Runner
from meshmae_preprocess.dataset.update import DatasetUpdate, UpdateReport
from meshmae_preprocess.errors import InputError, escape_filename, logger, retry_io
from meshmae_preprocess.settings import DEFAULT_IGNORE_LABEL, WHOLE_SURFACE_MAX_PATCHES, RegisteredSettings, Settings
from meshmae_preprocess.template import (
    TEMPLATE_FILE,
    Template,
    encode_template,
    make_template,
    read_registered_file,
    read_template,
)
from meshmae_preprocess.worker_pool import WorkerPool


def write_patch_dataset(
    root: epath.Path,
    directory: epath.Path,
    pool: WorkerPool,
    options: Mapping[str, Any],
    runner: Runner | None = None,
    force: bool = False,
) -> UpdateReport:
    """Converts the meshes under `root` to patches, and writes or updates the dataset in `directory`.

    Args:
        root: A directory of meshes, or one mesh.
        directory: The dataset's directory.
        pool: Runs discovery, and everything else unless `runner` is given.
        options: Fields of `Settings`, and `label_source`, `ignore_label` and `has_features`. An omitted one has the
            dataset's stored value, or in a new dataset its default.
        runner: Runs the per-file and per-shard tasks.
        force: Whether to remove and replace records even if `root` cannot be verified as their source.
    """
    setting_names = {field.name for field in dataclasses.fields(Settings)}
    setting_options = {name: value for name, value in options.items() if name in setting_names}
    other_options = {name: value for name, value in options.items() if name not in setting_names}
    with open_dataset_directory(directory, is_registered=False) as published:
        stored = published.metadata if published else DatasetMetadata(Settings(), [], [], "", DEFAULT_IGNORE_LABEL)
        settings = Settings(**vars(stored.settings) | setting_options)
        target = stored._replace(format_version=FORMAT_VERSION, **other_options)
        discovery = discover_dataset(
            root,
            pool,
            label_source=target.label_source,
            ignore_label=target.ignore_label,
            part_names=stored.face_class_names,
            attribute_names=settings.attribute_names,
            skip=directory,
        )
        print(*discovery.summary, sep="\n")
        if (discovery.has_face_labels or settings.attributes) and not published:
            settings = _choose_whole_surface_settings(
                discovery, settings, pool, has_patch_range="min_patches" in options
            )
        elif settings.attributes:
            settings = dataclasses.replace(settings, whole_surface=True)
        if published and settings != Settings():
            print("settings:", ", ".join(f"{name}={value}" for name, value in vars(settings).items()))
        target = target._replace(settings=settings, face_class_names=discovery.part_names)
        update = DatasetUpdate(root, discovery, directory, published, target, runner or LocalRunner(pool), force)
        return _log_split_problems(update.run())


def _choose_whole_surface_settings(
    discovery: Discovery, settings: Settings, pool: WorkerPool, has_patch_range: bool
) -> Settings:
    """The whole dataset has one size, so that its labelled and unlabelled meshes look alike."""
    settings = dataclasses.replace(settings, whole_surface=True)
    if has_patch_range:
        return settings
    settings = dataclasses.replace(settings, max_patches=WHOLE_SURFACE_MAX_PATCHES)
    patch_count = choose_patch_count(discovery.input_files, settings, pool)
    print(f"patches: {patch_count} for each mesh, or more where its surface needs them")
    return dataclasses.replace(settings, min_patches=patch_count)


def write_registered_dataset(
    root: epath.Path,
    directory: epath.Path,
    pool: WorkerPool,
    template_path: str | None = None,
    runner: Runner | None = None,
    force: bool = False,
) -> UpdateReport:
    """Stores the meshes under `root`, which share one topology. The arguments are those of `write_patch_dataset`.

    The template is `template_path`, or else the dataset's stored one, a `template.*` in `root`, or the first training
    mesh.
    """
    with open_dataset_directory(directory, is_registered=True) as published:
        discovery = discover_registered(root, skip=directory)
        print(*discovery.summary, sep="\n")
        if published and not template_path and (template := _read_stored_template(directory)):
            template_path = str(directory / TEMPLATE_FILE)
            template_data = retry_io((directory / TEMPLATE_FILE).read_bytes)
            print("the dataset keeps its template; pass --template to replace it")
        else:
            template_path = template_path or _choose_template_file(root, discovery)
            template = _make_template_from_file(template_path)
            template_data = encode_template(template)
        level_sizes = ", ".join(map(str, template.level_sizes))
        print(f"the template is {escape_filename(template_path)}, with levels of {level_sizes} vertices")
        target = DatasetMetadata(RegisteredSettings(template.digest), [], [], "")
        update = DatasetUpdate(root, discovery, directory, published, target, runner or LocalRunner(pool), force)
        return _log_split_problems(update.run(template_data))


def _read_stored_template(directory: epath.Path) -> Template | None:
    try:
        return retry_io(lambda: read_template(directory))
    except InputError:  # it is missing or corrupt, and is made again
        return None


def _choose_template_file(root: epath.Path, discovery: Discovery) -> str:
    if len(discovery.template_paths) > 1:
        names = " and ".join(sorted(escape_filename(epath.Path(path).name) for path in discovery.template_paths))
        raise InputError(f"{root} contains {names}; pass --template")
    # A held-out mesh's geometry must not shape the model's pooling levels.
    training_paths = [file.path for file in discovery.input_files if file.split == "train" and file.array_index is None]
    if not (paths := discovery.template_paths or training_paths):
        raise InputError(f"{root} contains no template.* and no training mesh with faces; pass --template")
    return paths[0]


def _make_template_from_file(path: str) -> Template:
    try:
        return make_template(retry_io(lambda: read_registered_file(path)))
    except InputError as error:
        raise InputError(f"the template {escape_filename(path)}: {error}") from error


def _log_split_problems(report: UpdateReport) -> UpdateReport:
    for message in (*describe_unseen_labels(report.entries), *describe_cross_split_copies(report.entries)):
        logger.warning(message)
    return report
