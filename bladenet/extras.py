"""Turns a missing optional dependency into an error with its install command."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distribution

from bladenet.errors import BadInput


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` into `BadInput` that says how to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise BadInput(
            f"this needs {error.name}, from bladenet's '{extra}' extra; "
            f"install it with: {_build_install_command(extra)}"
        ) from error


def _build_install_command(extra: str) -> str:
    """List the libraries of `extra` by name: `bladenet[extra]` on PyPI is not this project."""
    installed = distribution("bladenet")
    declared = (requirement.partition(";") for requirement in installed.requires or ())
    libraries = [library for library, _, marker in declared if f'extra == "{extra}"' in marker]
    if (installed.read_text("INSTALLER") or "").strip() == "uv":  # Its environments have no pip.
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *libraries])
    return shlex.join([sys.executable, "-m", "pip", "install", *libraries])
