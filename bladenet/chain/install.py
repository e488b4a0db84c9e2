"""Installs a chain's npm package from its shipped lockfile, once per user."""

import hashlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from bladenet.errors import BladenetError

NPM_PACKAGES_DIRECTORY = Path(__file__).parent / "npm"
MIN_MAJOR_VERSIONS = {"node": 26, "npm": 11}
NPM_OPTIONS = (
    "--include=optional",  # Anvil's binary is an optional dependency.
    "--cache=../downloads",  # npm's default cache is in HOME, which may be read-only.
    "--no-audit",
    "--no-fund",
    "--no-update-notifier",
    "--loglevel=error",
)


def find_node_program(name: str) -> str:
    """Return the path of `name`, which is `node` or `npm`. Raise if it is missing or too old."""
    problem = "it is not on PATH"
    if path := shutil.which(name):
        result = subprocess.run([path, "--version"], input="", capture_output=True, text=True)
        version = re.match(r"v?(\d+)\.\S+", result.stdout)
        if version and int(version[1]) >= MIN_MAJOR_VERSIONS[name]:
            return path
        problem = (
            f"{path} is {version[0]}" if version else f"{path} fails: {_summarise_stderr(result)}"
        )
    raise BladenetError(
        f"a local chain needs {name} {MIN_MAJOR_VERSIONS[name]} or newer, and {problem}; "
        "install Node.js from https://nodejs.org, or run with --chain none"
    )


def ensure_node_modules(kind: str) -> Path:
    """Return the node_modules directory of the chain `kind`, installing it atomically if needed."""
    package_directory = NPM_PACKAGES_DIRECTORY / kind
    version = hashlib.sha256((package_directory / "package-lock.json").read_bytes()).hexdigest()
    try:
        Path.home()  # npm and Ganache crash without one, wherever the cache is.
    except RuntimeError as error:
        raise BladenetError(
            f"{kind} needs a home directory, and this user has none; set HOME"
        ) from error
    cache = user_cache_path("bladenet")
    install_directory = cache / f"{kind}-{version[:16]}"
    try:
        if not install_directory.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(cache / f"{install_directory.name}.lock"):
                if not install_directory.exists():
                    _install_package(package_directory, install_directory)
    except OSError as error:
        raise BladenetError(
            f"cannot install {kind} in {cache}: {error.strerror}; "
            "set XDG_CACHE_HOME to a writable directory"
        ) from error
    return install_directory / "node_modules"


def _install_package(package_directory: Path, install_directory: Path) -> None:
    """Install through a new temporary directory: the npm of a killed run may still be writing."""
    command = [find_node_program("npm"), "ci", *NPM_OPTIONS]
    prefix = f"{install_directory.name}.partial-"
    for abandoned in install_directory.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=install_directory.parent) as scratch:
        staging = Path(scratch, "package")
        staging.mkdir()
        for name in ("package.json", "package-lock.json", ".npmrc"):
            shutil.copyfile(package_directory / name, staging / name)
        npm = subprocess.run(command, cwd=staging, input="", capture_output=True, text=True)
        if npm.returncode:
            raise BladenetError(
                f"npm could not install {package_directory.name}: {_summarise_stderr(npm)}"
            )
        staging.rename(install_directory)


def _summarise_stderr(failed: subprocess.CompletedProcess[str]) -> str:
    return "; ".join(failed.stderr.strip().splitlines()[:3])
