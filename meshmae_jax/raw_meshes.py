"""Preprocesses a `data.dir` of raw meshes into a dataset in the workdir."""

import subprocess
import sys

import jax
from etils import epath
from ml_collections import ConfigDict

from meshmae_jax.data.mesh_inputs import SIZE_INPUT
from meshmae_jax.data.table_columns import parse_names
from meshmae_jax.tasks.base import Task
from meshmae_jax.tasks.registry import find_task_type
from meshmae_jax.training.sharding import gather_from_hosts
from meshmae_jax.training.workdir import check_resume_config
from meshmae_preprocess.attributes.table import read_table
from meshmae_preprocess.buckets import prepare_buckets, reject_unsupported_bucket
from meshmae_preprocess.dataset.discovery import find_input_files
from meshmae_preprocess.dataset.metadata import INDEX_FILE, INFO_FILE, STAGING_DIRECTORY
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Level
from meshmae_preprocess.io import read_mesh_file

DATASET_DIRECTORY = "preprocessed"
# The command reports failed files with status 1 too, so the subprocess says by itself whether it wrote the dataset.
PROGRAM = """
import sys
from meshmae_preprocess.cli import main
try:
    main(sys.argv[1:])
except SystemExit as request:
    if request.code != 1:
        raise SystemExit(print(request.code, file=sys.stderr) or 2)
"""


def preprocess_raw_meshes(config: ConfigDict, workdir: epath.Path) -> ConfigDict:
    """Returns `config` with a dataset as its `data.dir`. A second call converts only the files that changed."""
    root = epath.Path(config.data.dir).expanduser()
    reject_unsupported_bucket(workdir, "workdir")
    reject_unsupported_bucket(root, "dataset")
    prepare_buckets([workdir, config.data.dir])
    dataset_files = (INFO_FILE, INDEX_FILE, STAGING_DIRECTORY)
    if not config.data.dir or not root.is_dir() or any((root / name).exists() for name in dataset_files):
        return config
    task_type, directory = find_task_type(config.task), workdir / DATASET_DIRECTORY
    arguments = [task_type.preprocess_command, str(root), str(directory), *_choose_flags(config, task_type, root)]
    config = ConfigDict(config.to_dict())
    config.data.dir = str(directory)
    if task_type.predicts_categories(Level.FACE):
        config.data.target = ""  # it was the label source
    # Another run's workdir is rejected before its dataset changes. The stored task may be a specialization.
    check_resume_config(
        workdir, config.to_dict() | {"task": None} if directory.exists() else {"data": {"fingerprint": ""}}
    )
    status = 0
    if jax.process_index() == 0:
        print(f"preprocessing {root} into {directory}", flush=True)
        # A new process, since the workers must not inherit JAX's threads or import the user's script.
        status = subprocess.run([sys.executable, "-P", "-c", PROGRAM, *arguments], check=False).returncode
    if any(gather_from_hosts(status)):
        raise InputError(f"data.dir={root} could not be preprocessed")
    return config


def _choose_flags(config: ConfigDict, task_type: type[Task], root: epath.Path) -> list[str]:
    """Also checks the table's columns, since preprocessing may take minutes."""
    data, files = config.data, [file.name for file in find_input_files(root)]
    targets, inputs = parse_names(data.target), parse_names(data.get("inputs") or "")
    has_face_labels = task_type.predicts_categories(Level.FACE)
    attributes = [name for name in inputs + ([] if has_face_labels else targets) if name != SIZE_INPUT]
    if data.table:
        table = read_table(data.table, files)
        table.find_columns(",".join([data.group, data.split]))
        mesh_attributes = read_mesh_file(root / files[0]).attributes
        table.find_columns(",".join(name for name in attributes if name not in mesh_attributes))
        attributes = [name for name in attributes if name in mesh_attributes and not table.has_column(name)]
    elif targets and task_type.predicts_categories(Level.MESH):
        raise InputError(f"data.target={data.target} names a column, and data.table is not set")
    if task_type.preprocess_command != "patches":
        return []
    label_source = (data.target or "auto") if has_face_labels else "none" if task_type.output else "auto"
    flags = ["--no-features", f"--label-source={label_source}"]
    return flags + [f"--attributes={','.join(attributes)}"] * bool(attributes)
