"""Times `bladenet run`, chain included, against scripts/bare_loop.py, as whole processes.

The two alternate, so that both meet the same machine.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from measuring import measure_process, measure_run

BARE_LOOP = [sys.executable, Path(__file__).with_name("bare_loop.py")]


def main() -> None:
    """Time both programs `--repeats` times, and print the ratio of their wall times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="default: simulated turbines")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    settings, ratios = {"data": options.data} if options.data else {}, []
    for _ in range(options.repeats):
        with tempfile.TemporaryDirectory() as temporary_directory:
            summary = Path(temporary_directory, "summary.json")
            baseline_cost = measure_process([*BARE_LOOP, json.dumps(settings), summary], summary)
            run_cost = measure_run(settings | {"processes": 2}, Path(temporary_directory, "run"))
        ratios.append(run_cost.seconds / baseline_cost.seconds)
        for name, cost in (("bare loop", baseline_cost), ("bladenet", run_cost)):
            mcc = cost.summary["test"]["mcc"]
            print(f"{name:10} {cost.seconds:6.1f} s {cost.peak_bytes / 1e9:5.2f} GB  MCC {mcc:.3f}")
    print(f"bladenet / bare loop: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
