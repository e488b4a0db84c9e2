import json
import sys
from contextlib import nullcontext

import pytest

from bladenet.errors import UnsupportedFormatVersionError
from bladenet.experiments import result_cache
from bladenet.experiments.sweeps import runner
from bladenet.experiments.sweeps.grid import build_grid
from tests.support.toy import ToyTask


@pytest.fixture
def rerun(tmp_path, monkeypatch):
    """Sweep a plug-in that has a helper module; yield a function that lists uncached attacks."""
    (tmp_path / "kept_helper.py").write_text("FACTOR = -5")
    (tmp_path / "kept_attack.py").write_text(
        "import kept_helper\ndef craft(updates, rng): return kept_helper.FACTOR * updates[0]"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(runner, "load_cached_task", lambda _: (ToyTask([100] * 5), None))
    grid = build_grid(
        {"attackers": 0.4}, {"attack": ["kept_attack:craft"], "seed": [0]}, ceilings=True
    )

    def run_sweep():
        ran = []

        def run_stub_cells(cells, _run):
            ran.extend(cell.attack for cell in cells)
            return nullcontext((cell, {}) for cell in cells)

        monkeypatch.setattr(runner, "_run_locally", run_stub_cells)
        runner.run_grid(grid, tmp_path / "out", lambda *_: None)
        return ran

    assert run_sweep() == ["absent", "kept_attack:craft"]
    yield run_sweep
    del sys.modules["kept_attack"], sys.modules["kept_helper"]


@pytest.mark.parametrize("file", ["kept_attack.py", "kept_helper.py"])
def test_editing_a_plugin_invalidates_only_its_cached_runs(rerun, tmp_path, file):
    assert rerun() == []
    with (tmp_path / file).open("a") as source:
        source.write("\nFACTOR = -6")
    assert rerun() == ["kept_attack:craft"]


def test_changing_bladenet_source_changes_the_cache_key(tmp_path, monkeypatch):
    monkeypatch.setattr(result_cache, "_PACKAGE_DIRECTORY", tmp_path)
    monkeypatch.setattr(
        result_cache, "_get_code_fingerprint", result_cache._get_code_fingerprint.__wrapped__
    )
    names = []
    for text in ("RATE = 1", "RATE = 2", "RATE = 1"):
        (tmp_path / "rules.py").write_text(text)
        names.append(result_cache.calculate_cache_key("a run"))
    assert names[0] == names[2] != names[1]


def test_sweep_with_a_newer_format_is_rejected(rerun, tmp_path):
    (tmp_path / "out" / "results.json").write_text(
        json.dumps({"format": result_cache.FORMAT_VERSION + 1})
    )
    with pytest.raises(UnsupportedFormatVersionError):
        rerun()
