"""Finds a config by its path or its bundled name, and applies `--config.field=value` arguments."""

import difflib
import inspect
import pathlib
import runpy
from collections.abc import Iterator, Sequence

from absl import flags
from ml_collections import ConfigDict, config_flags

from meshmae_jax import configs
from meshmae_preprocess.errors import InputError

FLAG_PREFIX = "--config."


def load_config(name: str, overrides: Sequence[str] = ()) -> ConfigDict:
    """Loads a config, and locks it so that a mistyped field is an error.

    Args:
        name: A bundled config or a Python file with `get_config`, and optionally a size, as in `pretrain:tiny`.
        overrides: Command-line arguments such as `--config.epochs=50`.

    Returns:
        The config, for `experiment.run`.
    """
    config_name, colon, size = name.rpartition(":")
    config_name, arguments = (config_name, [size]) if colon else (name, [])
    bundled_paths = {path.stem: path for path in pathlib.Path(configs.__file__).parent.glob("[!_]*.py")}
    del bundled_paths["common"]
    path = bundled_paths.get(config_name, pathlib.Path(config_name))
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"no config {config_name!r}; give a .py file or one of {', '.join(sorted(bundled_paths))}")
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise InputError(f"{path} defines no get_config()")
    if arguments and not inspect.signature(get_config).parameters:
        raise InputError(f"the config {config_name} has no sizes; remove ':{size}'")
    return _apply_overrides(get_config(*arguments), overrides)


def list_field_names(config: ConfigDict) -> Iterator[str]:
    """Yields the dotted name of each field."""
    for name, value in config.items():
        if isinstance(value, ConfigDict):
            yield from (f"{name}.{nested_name}" for nested_name in list_field_names(value))
        else:
            yield name


def _apply_overrides(config: ConfigDict, overrides: Sequence[str]) -> ConfigDict:
    field_names = list(list_field_names(config))
    for argument in overrides:
        field = argument.removeprefix(FLAG_PREFIX).partition("=")[0]
        if argument.startswith(FLAG_PREFIX) and field not in field_names:
            nested_matches = [name for name in field_names if name.endswith(f".{field}")]
            matches = nested_matches or difflib.get_close_matches(field, field_names, 1)
            raise InputError(
                f"the config has no field {field!r}" + (f"; did you mean {matches[0]!r}?" if matches else "")
            )

    flag_values, argv = flags.FlagValues(), ["meshmae", *overrides]
    try:
        holder = config_flags.DEFINE_config_dict("config", config, flag_values=flag_values, sys_argv=argv)
        _, *unknown_arguments = flag_values(argv, known_only=True)
    except flags.Error as error:
        raise InputError(" ".join(str(error).split())) from error
    if unknown_arguments:
        raise InputError(f"unknown argument {unknown_arguments[0]!r}; set a field as --config.FIELD=VALUE")
    return holder.value
