"""Runs a config once for each value of some fields, and prints a table of the results.

    python -m meshmae_jax.sweep --config pretrain:tiny --workdir W --config.data.dir=DST --vary mask_ratio=0.25,0.5,0.75

Fields vary one at a time, unless `+` joins them, as in a=1,2+b=3. Each pretraining run is then probed.
A value with commas stands in brackets, as in [a,b],[c,d]. Equivalent settings share one run. A sweep can resume.
"""

import argparse
import itertools
import json
import re
import sys
import urllib.parse
from collections.abc import Sequence

from meshmae_jax.formatting import format_metric
from meshmae_preprocess.buckets import prepare_buckets
from meshmae_preprocess.errors import InputError, exit_on_input_error

MESHMAE_ABLATIONS = (
    "seed=0,1,2",  # shows how large a difference must be to matter
    "mask_ratio=0.25,0.5,0.75,0.8",
    "loss.feature_weight=0,1",
    "loss.chamfer_weight=0,0.1,0.25,0.5,1,2",
    "model.face_order=original,rotate_left,rotate_right,random",
    "model.position=learned,face_max,flattened,centre",
)
# The components of the adaptive layer, each alone, and then all of them.
LAYER_COMPONENT_ABLATIONS = [
    f"model.weights={weights}+model.gate={gate}+model.pooling={pooling}"
    for weights, gate, pooling in (
        ("position", 0, 0),
        ("none", 0, 1),
        ("vertex", 0, 0),
        ("none", 1, 0),
        ("vertex", 1, 1),
    )
]
SPIRAL_ABLATIONS = (
    "model.variant=static,II,III,IV",
    "model.kernel_size=4,9,14",
    "model.rank=0.25,0.5,1,2,4",
    "model.activation=identity+model.variant=static,IV",
    *LAYER_COMPONENT_ABLATIONS,
)
FIELD_SEPARATOR = re.compile(r"\+(?=[a-z])")  # not the plus of 1e+3
BRACKETED_VALUE = re.compile(r"[\[(\"']([^\])\"']*)[\])\"']")
LIST_FIELD_LENGTHS = {"model.channels": 4, "model.pooled_lengths": 4}  # one number for each level
METRIC_NAMES = ("loss", "accuracy", "mean_iou", "mae", "r2", "error_mean", "error_median")
COLUMNS = [f"{split}_{name}" for split in ("validation", "test") for name in METRIC_NAMES]
COLUMNS += ["cross_validation_accuracy"]  # the probe's, over the training shapes


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m meshmae_jax.sweep", description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--config", required=True, metavar="NAME[:SIZE]")
    parser.add_argument("--workdir", required=True, help="gets a subdirectory for each run")
    parser.add_argument("--vary", action="append", metavar="FIELD=A,B,...", help="without it, the paper's ablations")
    args, overrides = parser.parse_known_args(argv)
    with exit_on_input_error():
        prepare_buckets(sys.argv[1:] if argv is None else argv)
        from meshmae_jax.training.runtime import prepare_process

        prepare_process()
        print(run_sweep(args.config, args.workdir, overrides, args.vary or ()))


def run_sweep(config_name: str, workdir: str, overrides: Sequence[str], variations: Sequence[str]) -> str:
    """Runs each setting of `variations`, and returns the results as a Markdown table."""
    from etils import epath

    from meshmae_jax.config_loading import load_config
    from meshmae_jax.config_resolution import resolve_config
    from meshmae_jax.experiment import execute_run, run
    from meshmae_jax.raw_meshes import preprocess_raw_meshes

    is_spiral_network = "variant" in load_config(config_name, overrides).model
    variations = variations or (SPIRAL_ABLATIONS if is_spiral_network else MESHMAE_ABLATIONS)
    settings = [setting for variation in variations for setting in expand_variation(variation)]
    # All are loaded first, so that a typing error does not surface after hours of training.
    configs = [
        load_config(config_name, [*overrides, *(f"--config.{field}" for field in FIELD_SEPARATOR.split(setting))])
        for setting in settings
    ]
    raw_directory, raw_target = configs[0].data.dir, configs[0].data.target
    dataset = preprocess_raw_meshes(configs[0], epath.Path(workdir).expanduser()).data
    for config in configs:
        if (config.data.dir, config.data.target) == (raw_directory, raw_target):
            config.data.update({"dir": dataset.dir, "target": dataset.target})
    results, results_by_config = [], dict[str, dict[str, float]]()
    for setting, config in zip(settings, configs, strict=True):
        resolved = resolve_config(config, epath.Path(workdir).expanduser() / urllib.parse.quote(setting, safe="=+"))
        config_key = json.dumps(resolved.record, sort_keys=True)
        if config_key not in results_by_config:
            result = results_by_config[config_key] = execute_run(resolved)
            if resolved.task.output is None:  # an encoder alone is judged by its probe
                probe_config = load_config("probe", [f"--config.init.checkpoint={resolved.workdir}"])
                probe_config.data.update(config.data.to_dict())
                probe_result = run(probe_config, f"{resolved.workdir}-probe")
                result |= {
                    name: value for name, value in probe_result.items() if name.endswith(("accuracy", "mae", "r2"))
                }
        results.append(results_by_config[config_key])

    columns = [column for column in COLUMNS if column in results[0]]
    if not columns:
        raise InputError("the runs have no held-out meshes to compare; pass --config.data.validation=0.2")
    columns += ["parameters"] * is_spiral_network
    rows = [["setting", *columns], ["---"] * (1 + len(columns))]
    for setting, result in zip(settings, results, strict=True):
        rows.append([setting.replace("|", "\\|"), *(format_metric(column, result[column]) for column in columns)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def expand_variation(variation: str) -> list[str]:
    """`a=1,2+b=3` gives `a=1+b=3` and `a=2+b=3`."""
    assignments = []
    for part in FIELD_SEPARATOR.split(variation):
        field, _, values = part.partition("=")
        assignments.append([f"{field}={value}" for value in _split_values(field, values)])
    return ["+".join(setting) for setting in itertools.product(*assignments)]


def _split_values(field: str, text: str) -> list[str]:
    """Values that contain commas stand in brackets or between semicolons, unless the field has a fixed length."""
    if BRACKETED_VALUE.match(text):
        return BRACKETED_VALUE.findall(text)
    if ";" in text:
        return text.split(";")
    items, length = text.split(","), LIST_FIELD_LENGTHS.get(field, 1)
    if len(items) % length:
        raise InputError(f"--vary {field}={text} has {len(items)} numbers, and each value of {field} has {length}")
    return [",".join(value) for value in itertools.batched(items, length)]


if __name__ == "__main__":
    main()
