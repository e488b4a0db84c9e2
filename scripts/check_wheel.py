"""Installs bladenet in a new environment outside the checkout, and uses it as a new user would."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Root becomes an account with no name, home or privilege, which can still read root's Python.
AS_USER = [] if os.geteuid() else ["unshare", "--user", "--map-user=54321", "--map-group=54321"]
PACKAGE_DEPRECATION = re.compile(r"/bladenet/\S+\.py:\d+: \w*(Deprecation|Future)Warning")
SMALL_RUN = "run --peers=3 --rounds=2 --processes=1 --set=steps=3 --set=simulated_days=15"
IMPORT_ALL = """
import importlib, pkgutil, bladenet, bladenet.errors
for module in pkgutil.walk_packages(bladenet.__path__, "bladenet."):
    try:
        importlib.import_module(module.name)
    except bladenet.errors.BadInput as lacking:
        print("lacks an extra:", module.name)
"""
NEEDS_EXTRA = {
    "onnx": "export first --out=model.onnx",
    "ray": f"{SMALL_RUN} --engine=ray --out=cluster",
    "images": "run --task=detect --data=boxes --out=detection",
}


class UserEnvironment:
    """A virtual environment with a read-only HOME and package, and an empty working directory."""

    def __init__(self, root: Path, python: str) -> None:
        self.venv_directory = root / "my env"
        self.working_directory = root / "my work"
        home = root / "my home"
        subprocess.run([python, "-m", "venv", self.venv_directory], check=True)
        self.python = str(self.venv_directory / "bin" / "python")
        [self.site_packages] = self.venv_directory.glob("lib/*/site-packages")
        self.working_directory.mkdir()
        home.mkdir(0o500)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "XDG_"))}
        self._environment = inherited | {
            "BLADENET_PASSWORD": "only for this check",
            "HOME": str(home),
            "PYTHONWARNINGS": "default::DeprecationWarning",
            "XDG_CACHE_HOME": str(root / "my cache"),
            # It may say where this machine finds packages.
            "NPM_CONFIG_USERCONFIG": inherited.get(
                "NPM_CONFIG_USERCONFIG", str(Path.home() / ".npmrc")
            ),
        }

    def run_program(
        self, program: str, *arguments: str, status: int = 0, unset: Iterable[str] = ()
    ) -> str:
        """Run the installed `program` without the variables in `unset`, and return its output.

        Exit if its exit status is not `status`, or if it prints a traceback or a deprecation
        warning from bladenet.
        """
        command = [*AS_USER, str(self.venv_directory / "bin" / program), *arguments]
        environment = {k: v for k, v in self._environment.items() if k not in unset}
        result = subprocess.run(
            command,
            cwd=self.working_directory,
            env=environment,
            input="",
            capture_output=True,
            text=True,
        )
        output = result.stdout + result.stderr
        if (
            result.returncode != status
            or "Traceback" in output
            or PACKAGE_DEPRECATION.search(output)
        ):
            sys.exit(
                f"{program} {shlex.join(arguments)} exited with {result.returncode}:\n{output}"
            )
        return output

    def run_bladenet(self, line: str, status: int = 0, unset: Iterable[str] = ()) -> str:
        """Run `bladenet` with the arguments in `line`, as `run_program` does."""
        print(f"bladenet {line}", flush=True)
        return self.run_program("bladenet", *line.split(), status=status, unset=unset)


def build_wheel(root: Path) -> Path:
    """Build the wheel from a copy in `root`: in the checkout, setuptools would add stale files."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    names = [name for name in names if (ROOT / name).is_file()]
    for name in names:
        (root / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, root / "source" / name)
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./source"]
    subprocess.run(build, cwd=root, check=True)
    [wheel] = root.glob("*.whl")
    with zipfile.ZipFile(wheel) as packed:
        if missing := {n for n in names if n.startswith("bladenet/")} - set(packed.namelist()):
            sys.exit(f"The wheel lacks {', '.join(sorted(missing))}.")
    return wheel


def install_package(requirement: str, user: UserEnvironment) -> None:
    """Install `requirement` and its dependencies from the package index, as the README says."""
    run_pip([user.python, "-m", "pip", "install", requirement])
    subprocess.run(["chmod", "-R", "a-w", user.site_packages / "bladenet"], check=True)


def run_pip(command: list[str]) -> None:
    """Run the install `command`. Compiling only the modules that get imported saves a minute."""
    command = [*command, "--quiet", "--no-compile"]
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
    result = subprocess.run(command, env=inherited, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{shlex.join(command)} exited with {result.returncode}:\n{result.stderr}")


def check_base_install(user: UserEnvironment) -> None:
    """Run the main commands as `user`, with no extra installed."""
    assert "set XDG_CACHE_HOME" in user.run_bladenet(f"{SMALL_RUN} --out=x", 1, ["XDG_CACHE_HOME"])
    with ThreadPoolExecutor() as pool:  # Two first runs at once.
        list(
            pool.map(user.run_bladenet, (f"{SMALL_RUN} --out={out}" for out in ("first", "second")))
        )
    subprocess.run(["chmod", "-R", "a-w", user.working_directory / "second"], check=True)
    user.run_bladenet("audit second")
    if AS_USER:  # Any other account has a home in /etc/passwd.
        assert "set HOME" in user.run_bladenet("audit second", 1, ["HOME"])
    user.run_program("python", str(ROOT / "deploy" / "sample_data.py"), "north")
    user.run_bladenet("data check north.csv")
    user.run_bladenet("predict first north.csv --out=alarms.csv")
    user.run_bladenet("evaluate first --processes=1")
    user.run_bladenet("report first")
    user.run_bladenet("node init north --name=north --data=north.csv")
    missing_extras = user.run_program("python", "-c", IMPORT_ALL)
    assert "bladenet.node" not in missing_extras, missing_extras


def check_extras(user: UserEnvironment) -> None:
    """Check that each missing extra gives an install hint, and that the hint's command works."""
    (user.working_directory / "boxes").mkdir()
    for extra, line in NEEDS_EXTRA.items():
        error_message, _, advice = user.run_bladenet(line, status=2).partition("install it with: ")
        assert f"'{extra}' extra" in error_message, error_message
        run_pip(shlex.split(advice.splitlines()[0]))
    missing_extras = user.run_program("python", "-c", IMPORT_ALL)
    assert "extra" not in missing_extras, missing_extras


def main() -> None:
    """Install the package in a temporary environment, and run the checks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the interpreter to install for")
    parser.add_argument("--git", action="store_true", help="install HEAD by URL, not a wheel")
    parser.add_argument("--no-extras", action="store_true", help="check only the base install")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bladenet wheel ") as temporary_directory:
        user = UserEnvironment(Path(temporary_directory), arguments.python)
        source = (
            f"git+{ROOT.as_uri()}" if arguments.git else str(build_wheel(Path(temporary_directory)))
        )
        install_package(source, user)
        check_base_install(user)
        if not arguments.no_extras:
            check_extras(user)
    print("The installed package works.")


if __name__ == "__main__":
    main()
