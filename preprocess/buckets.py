"""Configures the bucket drivers, and rejects a URL that cannot be opened before a command starts any work."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Iterable

from meshmae_preprocess.errors import InputError

DRIVERS = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs"}


def prepare_buckets(arguments: Iterable[object]) -> None:
    """Call this before the first access to the URLs in `arguments`, which are paths or command-line arguments.

    Raises:
        InputError: A URL has no installed driver.
        OSError: Access to a URL is denied.
    """
    for url, scheme in re.findall(r"((\w+)://[^\n,]*)", "\n".join(map(str, arguments))):
        if scheme not in DRIVERS:
            raise InputError(f"cannot open {scheme}:// paths; copy or mount the files, or use gs://")
        if importlib.util.find_spec(DRIVERS[scheme]) is None:
            raise InputError(f"{scheme}:// paths need a driver; run `pip install {DRIVERS[scheme]}`")
        import fsspec

        os.environ.setdefault("EPATH_USE_TF", "0")  # TensorFlow's file objects have no `readinto`
        # A cached listing would hide the files that other workers and hosts write.
        fsspec.config.conf.setdefault(scheme, {})["use_listings_cache"] = False
        with contextlib.suppress(FileNotFoundError):  # `exists` would report a denied read as a missing file
            fsspec.filesystem(scheme).info(url)


def reject_unsupported_bucket(path: object, role: str) -> None:
    """Raises an InputError if `path`, the directory of a `role` such as "dataset", is in a bucket other than gs://."""
    scheme, separator, _ = str(path).partition("://")
    if separator and scheme != "gs":  # ArrayRecord would take the URL for a local path
        raise InputError(f"a {role} cannot be stored at {path}; mount that bucket, or use gs://")
