"""Selects the label source of each mesh, from the surveys of all meshes."""

import collections
import itertools
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from meshmae_preprocess.attributes.labels import LabelSpec
from meshmae_preprocess.dataset.discovery.label_matching import Precedence, fold_selector, match_label_files
from meshmae_preprocess.dataset.discovery.label_survey import LabelCandidate, Survey, SurveyJob, survey_meshes
from meshmae_preprocess.dataset.discovery.listing import ListedFile, Listing, fold_name
from meshmae_preprocess.dataset.discovery.summary import MAX_LISTED_VALUES, format_list, format_mesh_count
from meshmae_preprocess.errors import InputError, escape_filename, format_error
from meshmae_preprocess.geometry.mesh import Level
from meshmae_preprocess.worker_pool import WorkerFailure, WorkerPool

NO_LABEL_SOURCE = "none"
LEVEL_SELECTORS = {"faces": Level.FACE, "vertices": Level.VERTEX}
MESHES_PER_TASK = 32
MAX_PALETTE_COLORS = 256  # more face colors in a whole dataset are appearance, not labels


class LabelSelection(NamedTuple):
    label_paths: list[tuple[str, ...]]  # for each mesh
    label_specs: list[LabelSpec]  # for each mesh
    part_names: dict[str, int]
    recognized_paths: set[str]  # the files with labels, whether or not they are read
    errors: dict[str, str]  # by the name of each mesh whose labels cannot be determined now
    summary: list[str]


def select_labels(
    meshes: Sequence[ListedFile],
    listing: Listing,
    pool: WorkerPool,
    label_source: str | None,
    ignore_label: int | None,
    stored_part_names: Mapping[str, int],
    attribute_names: Collection[str],
) -> LabelSelection:
    """Selects the label source of each of `meshes`. See `discover_dataset` for the arguments."""
    source, level = _parse_label_source(label_source)
    if source == NO_LABEL_SOURCE:
        surveys = [Survey([])] * len(meshes)
    else:
        surveys = _run_surveys(_make_survey_jobs(meshes, listing, source), pool)
    if source in map(fold_selector, attribute_names):
        raise InputError(f"{source} is both an attribute and the labels; pass another --label-source, or none")
    surveys = [
        survey._replace(
            candidates=[item for item in survey.candidates if item.match or item.name not in attribute_names]
        )
        for survey in surveys
    ]
    palette = _find_label_palette(surveys)
    selections = [_select_candidates(mesh, survey, palette) for mesh, survey in zip(meshes, surveys, strict=True)]
    errors = {mesh.name: survey.error for mesh, survey in zip(meshes, surveys, strict=True) if survey.error}
    if source not in ("", NO_LABEL_SOURCE) and not any(selections) and not errors and not listing.unavailable:
        selectors = sorted({candidate.selector for survey in surveys for candidate in survey.candidates})
        raise InputError(
            f"--label-source {label_source} matches no labels of any mesh; "
            f"choose from {format_list([*selectors, NO_LABEL_SOURCE], MAX_LISTED_VALUES)}"
        )

    selected = list(itertools.chain.from_iterable(selections))
    part_names = _assign_part_values(selected, stored_part_names, ignore_label)
    part_values = {fold_name(name): value for name, value in part_names.items()}
    common_levels = {candidate.levels for candidate in selected if len(candidate.levels) == 1}
    fallback_level = next(iter(common_levels))[0].value if len(common_levels) == 1 else ""
    unlabelled_spec = LabelSpec(ignore_label=ignore_label)

    def make_spec(candidates: list[LabelCandidate]) -> LabelSpec:
        if not candidates:
            return unlabelled_spec
        names = sorted({name for candidate in candidates for name in candidate.part_names})
        is_ambiguous = any(len(candidate.levels) > 1 for candidate in candidates)
        return LabelSpec(
            candidates[0].name,
            level,
            fallback_level if is_ambiguous else "",
            ignore_label,
            tuple((name, part_values[fold_name(name)]) for name in names),
        )

    summary = _describe_sources(surveys, selections)
    if any(candidate.part_names for candidate in selected):
        values = [f"{name} = {value}" for name, value in part_names.items()]
        summary.append(f"part names: {format_list(values, MAX_LISTED_VALUES)}")
    if selected and ignore_label is not None:
        summary.append(f"the label {ignore_label} means unlabelled (--ignore-label)")
    return LabelSelection(
        [tuple(candidate.match.file.path for candidate in selection if candidate.match) for selection in selections],
        list(map(make_spec, selections)),
        part_names,
        {candidate.match.file.path for survey in surveys for candidate in survey.candidates if candidate.match},
        errors,
        summary,
    )


def _parse_label_source(label_source: str | None) -> tuple[str, str]:
    """Splits `NAME`, `faces` or `NAME:vertices` into the folded name and the level, either of which may be ""."""
    name, _, last_part = (label_source or "").rpartition(":")
    if level := LEVEL_SELECTORS.get(last_part.lower()):
        return fold_selector(name), level.value
    source = fold_selector(label_source or "")
    return {"colours": "colors"}.get(source, source), ""


def _make_survey_jobs(meshes: Sequence[ListedFile], listing: Listing, source: str) -> list[SurveyJob]:
    matches = match_label_files(meshes, listing.other_files, source)
    all_matches = itertools.chain.from_iterable(matches.values())
    is_attribute_source = bool(source) and not any(source in match.selectors for match in all_matches)
    jobs = []
    for mesh in meshes:
        mesh_matches = matches.get(mesh, ())
        corrected = [match.file.path for match in mesh_matches if match.file.directory in listing.output_directories]
        jobs.append(SurveyJob(mesh, mesh_matches, source, is_attribute_source, frozenset(corrected)))
    return jobs


def _run_surveys(jobs: list[SurveyJob], pool: WorkerPool) -> list[Survey]:
    batches = list(itertools.batched(jobs, MESHES_PER_TASK))
    surveys: list[Survey] = []
    failed_indices: list[int] = []
    for batch, result in zip(batches, pool.map(survey_meshes, batches), strict=True):
        if not isinstance(result, list):  # repeat each mesh alone, so that a crash affects only the one that caused it
            failed_indices += range(len(surveys), len(surveys) + len(batch))
            result = [Survey([])] * len(batch)
        surveys += result
    retries = pool.map(survey_meshes, [[jobs[index]] for index in failed_indices])
    for index, result in zip(failed_indices, retries, strict=True):
        if isinstance(result, list):
            [surveys[index]] = result
        else:
            surveys[index] = Survey([], result.cause if isinstance(result, WorkerFailure) else format_error(result))
    return surveys


def _find_label_palette(surveys: Sequence[Survey]) -> frozenset[int]:
    """Returns the face colors that are labels: those of all multicolored meshes, unless they are too many."""
    color_sets = (candidate.colors for survey in surveys for candidate in survey.candidates)
    palette = frozenset[int]().union(*(colors for colors in color_sets if len(colors) > 1))
    return palette if len(palette) <= MAX_PALETTE_COLORS else frozenset()


def _select_candidates(mesh: ListedFile, survey: Survey, palette: frozenset[int]) -> list[LabelCandidate]:
    """Returns the selected candidates with the highest precedence. Conversion checks that they agree."""
    candidates = [
        candidate
        for candidate in survey.candidates
        if candidate.is_selected or (candidate.colors and candidate.colors <= palette)
    ]
    precedence = min((candidate.precedence for candidate in candidates), default=Precedence.BESIDE_MESH)
    candidates = [candidate for candidate in candidates if candidate.precedence == precedence]
    for match in (candidate.match for candidate in candidates):
        if match and match.rival:
            raise InputError(
                f"{match.file.name} may contain the labels of {mesh.name} or of {match.rival.name}; move it beside "
                "its mesh, or into a subdirectory with the name of its mesh's directory"
            )
    return candidates


def _assign_part_values(
    selected: Sequence[LabelCandidate], stored_part_names: Mapping[str, int], ignore_label: int | None
) -> dict[str, int]:
    """Numbers new part names in alphabetical order after the stored ones, which keep their values."""
    named = next((candidate for candidate in selected if candidate.part_names), None)
    numbered = next((candidate for candidate in selected if candidate.has_numbers), None)
    if named and numbered:
        raise InputError(
            f"{named.origin} has part names and {numbered.origin} has integers, so their parts cannot be matched; "
            "use one kind in all files, or select one with --label-source"
        )
    part_names = dict(stored_part_names)
    known_keys = set(map(fold_name, part_names))
    values = (value for value in itertools.count(max(part_names.values(), default=-1) + 1) if value != ignore_label)
    new_names = {name for candidate in selected for name in candidate.part_names}
    for name in sorted(new_names, key=lambda name: (fold_name(name), name.swapcase())):
        if fold_name(name) not in known_keys:
            known_keys.add(fold_name(name))
            part_names[name] = next(values)
    return part_names


def _describe_sources(surveys: Sequence[Survey], selections: Sequence[list[LabelCandidate]]) -> list[str]:
    read_counts, unread_counts = collections.Counter[str](), collections.Counter[tuple[str, str]]()
    for survey, selection in zip(surveys, selections, strict=True):
        read_counts.update(candidate.description for candidate in selection)
        unread = (candidate for candidate in survey.candidates if candidate not in selection)
        unread_counts.update((candidate.description, candidate.selector) for candidate in unread)
    sources = [f"{description} ({format_mesh_count(count)})" for description, count in read_counts.most_common()]
    summary = [f"face labels: {format_list(sources, MAX_LISTED_VALUES) or 'none'}"]
    if sources and (unlabelled_count := sum(not selection for selection in selections)):
        summary[0] += f"; {format_mesh_count(unlabelled_count)} without labels"
    for (description, selector), count in unread_counts.most_common(MAX_LISTED_VALUES):
        line = f"not read: {description} ({format_mesh_count(count)}); --label-source {shlex.quote(selector)} reads it"
        summary.append(escape_filename(line))
    if len(unread_counts) > MAX_LISTED_VALUES:
        summary.append(f"not read: {len(unread_counts) - MAX_LISTED_VALUES:,} less frequent sources")
    return summary
