import errno
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.runs import run_bladenet


def test_the_version_option_prints_the_package_version():
    assert run_bladenet("--version").stdout == f"bladenet {version('bladenet')}\n"


def test_help_loads_no_slow_library():
    profiling = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = run_bladenet("run", "--help", env=profiling).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in imports}
    assert "typer" in loaded
    assert loaded.isdisjoint({"bladenet.settings", "numpy", "polars", "eth_utils"})


def test_an_error_is_one_line_without_control_characters(tmp_path):
    (config := tmp_path / "run.toml").write_text('"\\u001b[2J\\nx" = 1')
    stderr = run_bladenet("quote", "--config", config, status=2).stderr
    assert stderr == "bladenet: there is no setting '?[2J x'\n"


def test_a_full_disk_is_reported_without_a_traceback():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-uc", "from bladenet.cli.main import main; main()", "--version"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr == f"bladenet: [Errno {errno.ENOSPC}] {os.strerror(errno.ENOSPC)}\n"


def test_a_file_name_that_starts_with_a_tilde_is_not_expanded(tmp_path):
    stderr = run_bladenet("data", "check", "~$book.xlsx", status=2, cwd=tmp_path).stderr
    assert "no such file or directory: ~$book.xlsx" in stderr


def test_exit_prints_no_leak_warning_after_torch_has_imported_triton():
    pytest.importorskip("triton")
    code = "import triton; from bladenet.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "--version"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
