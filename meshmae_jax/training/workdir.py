"""The files in a run's workdir, and the check that it belongs to a given run."""

import json
from collections.abc import Mapping
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.filesystem import write_atomically

CONFIG_FILE, METRICS_FILE, RESULT_FILE = "config.json", "metrics.jsonl", "result.json"
# Prefixes of the fields that affect how a run is computed or reported, and not what it learns.
RESUME_IGNORED_FIELDS = (
    "log_every",
    "checkpoint_every",
    "keep_every",
    "eval_every",
    "probes.",
    "few_shot.",
    "profile",
    "attention",
    "controls",
    "default_",
    "sharding.",
    "data.dir",
    "data.table",
    "data.threads",
    "data.test",
)
FINGERPRINT_CAUSES = {
    "data.fingerprint": "its dataset had other records",
    "data.columns_fingerprint": "data.table had other values",
    "init.fingerprint": "init.checkpoint has other weights than when that run started",
}


def read_config(workdir: epath.Path) -> dict[str, Any]:
    """Returns the stored config by dotted field names, or nothing if the workdir has none."""
    if not (workdir / CONFIG_FILE).exists():
        return {}
    try:
        return flatten_dict(json.loads((workdir / CONFIG_FILE).read_text()), sep=".")
    except (ValueError, AssertionError) as error:
        raise InputError(f"{workdir / CONFIG_FILE} is not a run's config; choose another workdir") from error


def check_resume_config(workdir: epath.Path, config: Mapping[str, Any]) -> None:
    """Rejects a workdir that contains another run. A field that is None in `config` matches any value."""
    if not (workdir / CONFIG_FILE).exists():
        for name in (METRICS_FILE, RESULT_FILE, "checkpoints"):
            if (workdir / name).exists():
                raise InputError(f"{workdir} contains {name} but no {CONFIG_FILE}; choose another workdir")
        return
    stored = {"task": None, **read_config(workdir)}
    for name, value in sorted(flatten_dict(dict(config), sep=".").items(), key=lambda item: item[0] != "task"):
        # A run from an earlier release lacks the newer fields.
        if value is not None and stored.get(name, value) != value and not name.startswith(RESUME_IGNORED_FIELDS):
            cause = FINGERPRINT_CAUSES.get(name, f"{name} was {stored[name]!r}, and is now {value!r}")
            raise InputError(f"{workdir} contains a different run: {cause}; choose another workdir")


def write_json(path: epath.Path, values: Mapping[str, Any]) -> None:
    write_atomically(path, (json.dumps(values, indent=2) + "\n").encode())
