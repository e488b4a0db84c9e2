"""Loads a user-defined task, attack or defence, specified as module:object."""

import sys
import sysconfig
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

from bladenet.errors import BadInput, BladenetError

INLINE_PREFIX = "<python>:"  # Prefixes the name of a plug-in that was passed as an object.
_NON_USER_DIRECTORIES = (
    str(Path(__file__).parent),
    *map(sysconfig.get_path, ("stdlib", "scripts")),
)


@dataclass(frozen=True)
class InlinePlugin:
    """A plug-in passed as an object, with the name under which the settings refer to it."""

    name: str
    value: object


def load_plugin(
    kind: str, name: str, built_in: Iterable[str], allowed_plugins: Collection[object]
) -> object:
    """Return the plug-in `name` of `kind`, instantiated if it is a class.

    `built_in` lists the valid names for the error message; see `find_plugin` for `allowed_plugins`.
    """
    if ":" not in name:
        known = ", ".join(built_in)
        raise BadInput(f"no {kind} is called '{name}'; choose from {known}, or give module:object")
    plugin = find_plugin(kind, name, allowed_plugins)
    with wrap_user_errors(f"cannot load the {kind} {name}"):
        return plugin() if isinstance(plugin, type) else plugin


def find_plugin(kind: str, name: str, allowed_plugins: Collection[object]) -> object:
    """Return the plug-in `name` of `kind`, if it is in `allowed_plugins`.

    Importing runs code, so a name that comes only from a directory or a chain is rejected.
    `allowed_plugins` holds the names and `InlinePlugin` objects that the user passed directly.
    """
    for plugin in allowed_plugins:
        if isinstance(plugin, InlinePlugin) and plugin.name == name:
            return plugin.value
    if name.startswith(INLINE_PREFIX):
        raise BadInput(f"this run's {kind} was an object in Python; pass it there again")
    if name not in allowed_plugins:
        raise BadInput(f"this run used its own {kind}; if you trust it, pass --{kind} {name}")
    return import_plugin(kind, name, Path.cwd())


def import_plugin(kind: str, name: str, directory: Path | None) -> object:
    """Import `name` from the installed packages, or else from `directory`."""
    error_prefix = f"cannot load the {kind} {name}"
    module, _, attribute_path = name.partition(":")
    parts = (*module.split("."), *attribute_path.split("."))
    if module.endswith(".py") or not all(part.isidentifier() for part in parts):
        raise BadInput(
            f"{error_prefix}: name a module and an object in it, "
            f"as in folder.file:{kind} for folder/file.py"
        )
    if directory and str(directory) not in sys.path:
        sys.path.append(str(directory))
    with wrap_user_errors(error_prefix):
        try:
            return resolve_name(name)
        except AttributeError:
            if (
                directory
                and (shadowed_file := directory / f"{module}.py").exists()
                and _is_library(module)
            ):
                raise BadInput(
                    f"{error_prefix}: a library is called '{module}'; rename {shadowed_file}"
                ) from None
            raise


@contextmanager
def wrap_user_errors(error_prefix: str) -> Iterator[None]:
    """Re-raise an exception as `BadInput`, with `error_prefix` and the line in the user's code."""
    try:
        yield
    except BladenetError:
        raise
    except (Exception, SystemExit) as error:  # A script may parse its arguments as it is imported.
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if is_user_file(frame.filename)]
        location = (
            f" ({user_frames[-1].filename}, line {user_frames[-1].lineno})" if user_frames else ""
        )
        raise BadInput(f"{error_prefix}: {type(error).__name__}: {error}{location}") from error


def is_user_file(file: str) -> bool:
    """Return whether `file` belongs to neither Python, an installed library nor bladenet.

    Frozen modules have file names in angle brackets.
    """
    path = Path(file)
    installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    return not (
        file.startswith("<") or installed or any(map(path.is_relative_to, _NON_USER_DIRECTORIES))
    )


def _is_library(module: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and not is_user_file(getattr(loaded, "__file__", None) or "<")
