"""Determines which label sources a mesh has. Worker processes run this for every mesh, so it parses few meshes."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from meshmae_preprocess.attributes.embedded import (
    COLORS,
    AttributeListing,
    list_attributes,
    list_parsed_attributes,
)
from meshmae_preprocess.attributes.label_columns import LabelColumn, NotLabelsError, select_label_name
from meshmae_preprocess.attributes.label_files import DEDICATED_SUFFIXES, read_label_file
from meshmae_preprocess.attributes.labels import EDGE_LINES, convert_attribute, list_part_names
from meshmae_preprocess.dataset.discovery.label_matching import LabelMatch, Precedence, fold_selector
from meshmae_preprocess.dataset.discovery.listing import ListedFile
from meshmae_preprocess.errors import InputError, format_error, retry_io
from meshmae_preprocess.geometry.mesh import Level, MeshFile
from meshmae_preprocess.io import read_mesh_file

MAX_LABEL_COLORS = 64  # a mesh with more face colors has a texture
MIN_LABEL_COUNT = 8  # a shorter file counts as labels only if the mesh is as small
MAX_UNREPEATED_LABELS = 256
COLOR_LABEL_SUFFIXES = (".ply", ".off")  # in other formats, face colors are nearly always appearance

_PREDICTION_DIRECTORY = re.compile(r"(?:^|[\W_])(?:pred(?:s|ictions?|icted)?|results?|outputs?)(?:$|[\W_])")
_SUBDIVNET_AUXILIARY_KEYS = ("raw_labels", "raw_to_sub")


class SurveyJob(NamedTuple):
    mesh: ListedFile
    matches: Sequence[LabelMatch]
    source: str  # the folded value of `--label-source`, or ""
    is_attribute_source: bool = False  # whether `source` selects no label file of any mesh by its name
    corrected_paths: frozenset[str] = frozenset()  # those of `matches` that lie among a model's outputs


class LabelCandidate(NamedTuple):
    """A column of a label file, or an attribute of the mesh file."""

    description: str
    selector: str  # the value of `--label-source` that selects it
    is_selected: bool  # by `--label-source` or, without that flag, by default
    precedence: Precedence
    name: str = ""  # for `LabelSpec.name`
    match: LabelMatch | None = None
    part_names: tuple[str, ...] = ()
    has_numbers: bool = True  # whether its labels are integers, not names
    levels: tuple[Level, ...] = ()  # those whose element count equals the file's label count
    colors: frozenset[int] = frozenset()  # if it is face colors that may be labels by default

    @property
    def origin(self) -> str:
        return self.match.file.name if self.match else self.description


class Survey(NamedTuple):
    candidates: list[LabelCandidate]
    error: str = ""  # why the mesh or one of its label files cannot be read now


def survey_meshes(jobs: Sequence[SurveyJob]) -> list[Survey]:
    """Surveys several meshes in one task, since one mesh takes less time than a message to a worker."""
    return [_survey_mesh(job) for job in jobs]


def _survey_mesh(job: SurveyJob) -> Survey:
    try:
        return retry_io(lambda: Survey(list(_list_candidates(job))))
    except (OSError, MemoryError) as error:
        return Survey([], format_error(error))


class _SurveyedMesh:
    """Parses a mesh at most once, and only on demand. A malformed one has no attributes; conversion reports it."""

    def __init__(self, file: ListedFile) -> None:
        self._path, self._is_regular = epath.Path(file.path), file.is_regular
        self.listing = AttributeListing({})
        if file.is_regular:
            with contextlib.suppress(InputError):
                self.listing = list_attributes(self._path)

    @functools.cached_property
    def _parsed(self) -> MeshFile | None:
        with contextlib.suppress(InputError):
            return read_mesh_file(self._path) if self._is_regular else None
        return None

    def list_exactly(self) -> AttributeListing:
        return self.listing if self._parsed is None else list_parsed_attributes(self._parsed)

    def read_attribute(self, name: str) -> LabelColumn | None:
        if self._parsed is not None and name in self._parsed.attributes:
            with contextlib.suppress(InputError):
                return convert_attribute(self._parsed.attributes[name])
        return None


def _list_candidates(job: SurveyJob) -> Iterator[LabelCandidate]:
    mesh = _SurveyedMesh(job.mesh)
    has_label_file = False
    for match in job.matches:
        for candidate in _list_file_candidates(job, match, mesh):
            has_label_file |= candidate.is_selected
            yield candidate
    yield from _list_embedded_candidates(job, mesh, has_label_file)


def _list_file_candidates(job: SurveyJob, match: LabelMatch, mesh: _SurveyedMesh) -> Iterator[LabelCandidate]:
    # Another program's predictions look like labels in every respect but their directory.
    is_prediction = match.file.path not in job.corrected_paths and any(
        _PREDICTION_DIRECTORY.search(name.lower()) for name in match.directories
    )
    is_file_selected = job.source in match.selectors if job.source else not is_prediction
    file_selector = "/".join(match.directories) or match.affix.strip("-_. ") + match.file.suffix.lower()
    file_candidate = LabelCandidate(match.pattern, file_selector, is_file_selected, match.precedence, match=match)
    try:
        label_file = read_label_file(epath.Path(match.file.path))
    except NotLabelsError:
        return
    except InputError:  # conversion fails this mesh with the cause
        yield file_candidate._replace(has_numbers=False)
        return

    is_dedicated = match.file.suffix.lower() in DEDICATED_SUFFIXES
    for name, column in label_file.columns.items():
        is_default = name == label_file.default
        is_named = bool(job.source) and fold_selector(name) == job.source
        if name in _SUBDIVNET_AUXILIARY_KEYS:
            continue
        if not (is_named or (is_dedicated and is_default) or _is_plausible(column, is_default, match, mesh)):
            continue
        candidate = file_candidate._replace(
            is_selected=is_named or (is_default and is_file_selected),
            part_names=list_part_names(column),
            has_numbers=not column.names and bool(column.valid.any()),
            levels=tuple(level for level, count in (mesh.listing.counts or {}).items() if count == len(column.values)),
        )
        if not is_default:
            candidate = candidate._replace(description=f"{name} in {match.pattern}", selector=name, name=name)
        yield candidate


def _is_plausible(column: LabelColumn, is_default: bool, match: LabelMatch, mesh: _SurveyedMesh) -> bool:
    """Distinguishes labels from notes, landmark indices and other data in a file with a general suffix."""
    row_count, distinct_count = len(column.values), len(np.unique(column.values[column.valid]))
    has_repeats = row_count >= MIN_LABEL_COUNT and 2 * distinct_count <= row_count
    is_face_list = column.first_index is not None
    if is_default and has_repeats and (not is_face_list or match.affix or match.directories):
        return True  # even if the count is wrong, so that a truncated file is an error
    if distinct_count > MAX_UNREPEATED_LABELS and not has_repeats:
        return False
    counts = mesh.listing.counts or mesh.list_exactly().counts
    if counts is None:
        return False
    return 2 * row_count >= counts[Level.FACE] if is_face_list else row_count in counts.values()


def _list_embedded_candidates(job: SurveyJob, mesh: _SurveyedMesh, has_label_file: bool) -> Iterator[LabelCandidate]:
    suffix, listing = job.mesh.suffix.lower(), mesh.listing
    is_in_ply_header = suffix == ".ply" and job.source in map(fold_selector, listing.levels)
    if job.is_attribute_source and not has_label_file and not is_in_ply_header:
        listing = mesh.list_exactly()
    levels = listing.levels
    face_names = [name for name, level in levels.items() if level == Level.FACE]
    default_name = select_label_name(face_names) or select_label_name(list(levels))
    default_name = default_name or (EDGE_LINES if EDGE_LINES in levels else None)

    for name, level in levels.items():
        is_selected = fold_selector(name) == job.source if job.source else name == default_name
        description = f"edge labels in *{suffix}" if name == EDGE_LINES else f"{level} {name} in *{suffix}"
        candidate = LabelCandidate(description, name, is_selected, Precedence.EMBEDDED, name)
        has_names = is_selected and name in listing.categories
        may_be_color_labels = (name, level) == (COLORS, Level.FACE) and suffix in COLOR_LABEL_SUFFIXES
        if has_label_file:
            yield candidate
        elif may_be_color_labels and not job.source and not default_name:
            column = mesh.read_attribute(name)
            colors = frozenset(np.unique(column.values[column.valid]).tolist() if column else ())
            label_colors = colors if len(colors) <= MAX_LABEL_COLORS else frozenset()
            yield candidate._replace(precedence=Precedence.FACE_COLORS, colors=label_colors)
        elif has_names:
            column = mesh.read_attribute(name)
            part_names = list_part_names(column) if column else ()
            yield candidate._replace(part_names=part_names, has_numbers=column is not None and not column.names)
        else:
            yield candidate
