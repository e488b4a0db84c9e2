import polars as pl
import pytest

from bladenet.data.simulator import simulate_farm
from tests.report.pages import HOSTILE_NAMES
from tests.support.runs import launch_run, run_toy_task


@pytest.fixture(scope="session")
def farm_run(tmp_path_factory):
    """Icing learnt from files with hostile names, which lie beside the run in `farm`."""
    root = tmp_path_factory.mktemp("report")
    (root / "farm").mkdir()
    for name, record in zip(HOSTILE_NAMES, simulate_farm(3, 60, seed=1), strict=True):
        columns = dict(zip(record.channels, record.values.T, strict=True))
        time = pl.from_epoch(pl.Series(record.seconds.astype(int)))
        rows = pl.DataFrame({"time": time, **columns, "icing": record.labels})
        with (root / "farm" / f"{name}.parquet").open("wb") as file:
            rows.write_parquet(file)
    quick = {"rounds": 3, "steps": 25, "window": 4, "validation_rows": 64, "processes": 1}
    launch_run(
        {"data": root / "farm", "chain": "none"} | quick,
        root / "run",
    )
    return root / "run"


@pytest.fixture(scope="session")
def chain_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "run"
    run_toy_task(path, chain="ganache", rounds=4, attack="sign-flip", attackers=0.2)
    return path
