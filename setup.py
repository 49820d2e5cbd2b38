"""Maps the checkout's directories to the two installed packages. The rest is in pyproject.toml."""

import platform
import sys

from setuptools import find_packages, setup

# uv ignores the upper bound of `requires-python`, and would report a resolver conflict instead.
if sys.version_info >= (3, 15):
    sys.exit(f"meshmae-jax requires Python 3.14, not {platform.python_version()}; run `uv venv --python 3.14`")

PACKAGE_DIRECTORIES = {
    "meshmae_jax": "meshmae_jax",
    "meshmae_jax.configs": "configs",
    "meshmae_preprocess": "preprocess",
}

setup(
    package_dir=PACKAGE_DIRECTORIES,
    packages=[
        *PACKAGE_DIRECTORIES,
        *(
            f"{package}.{subpackage}"
            for package, directory in PACKAGE_DIRECTORIES.items()
            for subpackage in find_packages(directory)
        ),
    ],
    package_data={
        "meshmae_jax": ["py.typed", "builtin/*.safetensors"],
        "meshmae_jax.visualization": ["*.html", "*.js"],
        "meshmae_preprocess": ["py.typed"],
    },
)
