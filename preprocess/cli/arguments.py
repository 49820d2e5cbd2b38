"""The arguments and the final report that several commands share, `meshmae`'s included."""

import argparse
import math
import sys
from typing import Any

from meshmae_preprocess.settings import DEFAULT_MAX_PATCHES, DEFAULT_PATCHES, Settings
from meshmae_preprocess.worker_pool import DEFAULT_TIMEOUT, count_available_cores

MAX_FAILURES_SHOWN = 10


def add_pool_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds `--workers` and `--timeout`, the arguments of a `WorkerPool`."""
    parser.add_argument(
        "--workers",
        type=parse_positive_integer,
        default=count_available_cores(),
        metavar="N",
        help="worker processes (all cores)",
    )
    parser.add_argument(
        "--timeout",
        type=parse_positive_integer,
        default=DEFAULT_TIMEOUT,
        metavar="S",
        help="seconds that one mesh may take (%(default)d)",
    )


def add_base_faces(parser: argparse.ArgumentParser) -> None:
    """Adds `--base-faces`, whose value is a pair of patch counts, or None if it is omitted."""
    parser.add_argument(
        "--base-faces",
        type=parse_face_range,
        metavar="N|MIN:MAX",
        help="patches per mesh, and the maximum for a mesh that needs more (96:256; with labels, by their detail)",
    )


def add_remeshing_arguments(parser: argparse.ArgumentParser, default_variants: int) -> None:
    """Adds an argument for each field of `Settings`. An omitted one is None."""
    parser.add_argument(
        "--variants", type=int, metavar="N", help=f"random remeshings of each mesh ({default_variants})"
    )
    add_base_faces(parser)
    parser.add_argument("--proxy-faces", type=int, metavar="N", help="follow a simplification, not the input surface")
    parser.add_argument("--seed", type=int, metavar="N", help="the same seed gives the same bytes (0)")


def get_setting_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the fields of `Settings` that the arguments of `add_remeshing_arguments` set."""
    options = {"variants": args.variants, "seed": args.seed, "proxy_faces": args.proxy_faces}
    options["min_patches"], options["max_patches"] = args.base_faces or (None, None)
    return {name: value for name, value in options.items() if value is not None}


def make_settings(base_faces: tuple[int, int] | None, **other_fields: Any) -> Settings:
    """Returns the settings with the value of `--base-faces`."""
    min_patches, max_patches = base_faces or (DEFAULT_PATCHES, DEFAULT_MAX_PATCHES)
    return Settings(min_patches=min_patches, max_patches=max_patches, **other_fields)


def parse_face_range(text: str) -> tuple[int, int]:
    """Parses `N` or `MIN:MAX` into the minimum and maximum patch count."""
    minimum, separator, maximum = text.partition(":")
    return int(minimum), int(maximum) if separator else max(int(minimum), DEFAULT_MAX_PATCHES)


def parse_positive_integer(text: str) -> int:
    return parse_integer(text, 1)


def parse_integer(text: str, minimum: int, maximum: float = math.inf) -> int:
    if not text.strip().isdecimal() or not minimum <= int(text) <= maximum:
        allowed = f"of {minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise argparse.ArgumentTypeError(f"must be an integer {allowed}, not {text!r}")
    return int(text)


def report_and_exit(summary: str, failures: dict[str, str]) -> None:
    """Prints the first failures and a last line that counts them all. Exits with status 1 if there are any."""
    for file, cause in list(failures.items())[:MAX_FAILURES_SHOWN]:
        print(f"{file}: {cause}", file=sys.stderr)
    note = " (all are in failures.tsv)" if len(failures) > MAX_FAILURES_SHOWN else ""
    print(f"{summary}; {len(failures):,} failed{note}")
    if failures:
        sys.exit(1)
