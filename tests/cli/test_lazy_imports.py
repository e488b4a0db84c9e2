"""web3 takes a second to import, so only commands that use a chain may import it."""

import subprocess
import sys

from tests.support.nodes import TINY_SETTINGS
from tests.support.runs import write_peers

SCRIPT = """
import sys
from bladenet.cli.main import app

for line in sys.argv[1:]:
    app(line.split(), standalone_mode=False)
    print("web3" in sys.modules, file=sys.stderr)
"""


def test_only_a_command_that_uses_a_chain_imports_web3(tmp_path):
    write_peers(tmp_path / "data", "abc")
    data = "--data=data --label=broken " + " ".join(
        f"--set={k}={v}" for k, v in TINY_SETTINGS.items()
    )
    offline_lines = [
        "data check data --task=series --label=broken",
        f"quote {data}",
        f"run {data} --rounds=2 --processes=1 --chain=none --out=offline",
        "audit offline",
        "predict offline data/a.csv --out=alarms.csv",
        "evaluate offline --processes=1",
        "report offline",
    ]
    online_line = f"run {data} --rounds=1 --processes=1 --chain=anvil --out=online"
    command = [sys.executable, "-c", SCRIPT, *offline_lines, online_line]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    results = [line for line in done.stderr.splitlines() if line in ("True", "False")]
    assert results == len(offline_lines) * ["False"] + ["True"], done.stderr
