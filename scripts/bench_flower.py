"""Times `bladenet run`, with its defaults, against Flower's simulation of the same work.

The systems alternate, so that all meet the same machine. Start it through scripts/bench.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median
from typing import Any

from measuring import ProcessCost, measure_process, measure_run

FLOWER = [
    Path(__file__).parents[1] / ".venv-flower/bin/python",
    Path(__file__).parent / "flower/server.py",
]
SYSTEMS = ("bladenet", "flower", "flower_with_our_step")
FEW_PEERS, FEW_PEERS_ROUNDS, MANY_PEERS_ROUNDS = 10, 20, 5
TURBINE_DAYS = 1200  # Simulated, and divided among the peers, so more peers have fewer rows each.


def build_settings(peers: int, seed: int, options: argparse.Namespace) -> dict[str, object]:
    """Return the run settings for `peers` peers and `seed`."""
    rounds = FEW_PEERS_ROUNDS if peers <= FEW_PEERS else MANY_PEERS_ROUNDS
    settings: dict[str, object] = {"peers": peers, "rounds": rounds, "seed": seed, "device": "cpu"}
    if options.data:
        settings["data"] = str(options.data.resolve())
    else:
        settings["simulated_days"] = max(TURBINE_DAYS // peers, 5)
    return settings | ({"steps": options.steps} if options.steps else {})


def measure_system(system: str, settings: dict[str, object]) -> ProcessCost:
    """Run `system` with `settings` in a temporary directory, and return its cost."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        out = Path(temporary_directory, "out")
        if system == "bladenet":
            return measure_run(settings, out)
        step = ["--our-step"] if system == "flower_with_our_step" else []
        return measure_process([*FLOWER, json.dumps(settings), out, *step], out)


def extract_metrics(cost: ProcessCost) -> dict[str, float]:
    """Return the time, memory and test MCC in `cost`, rounded."""
    return {
        "seconds": round(cost.seconds, 2),
        "seconds_per_round": round(cost.summary["seconds_per_round"], 3),
        "peak_gb": round(cost.peak_bytes / 1e9, 2),
        "mcc": round(cost.summary["test"]["mcc"], 3),
    }


def compare_systems(runs: dict[str, dict[str, list[dict[str, float]]]]) -> dict[str, Any]:
    """Return the ratios of Flower's metrics to bladenet's: medians over same-seed `runs`."""

    def calculate_ratios(key: str, other_system: str = "flower") -> dict[str, float]:
        pairs = {
            peers: zip(by_system[other_system], by_system["bladenet"], strict=True)
            for peers, by_system in runs.items()
        }
        return {
            peers: round(median(a[key] / b[key] for a, b in run_pairs), 2)
            for peers, run_pairs in pairs.items()
        }

    return {
        "speedup": calculate_ratios("seconds"),
        "speedup_per_round": calculate_ratios("seconds_per_round"),
        "speedup_over_flower_with_our_step": calculate_ratios("seconds", "flower_with_our_step"),
        "memory_ratio": calculate_ratios("peak_gb"),
        "mcc": {
            peers: {
                system: round(fmean(run["mcc"] for run in by_system[system]), 3)
                for system in by_system
            }
            for peers, by_system in runs.items()
        },
    }


def main() -> None:
    """Measure every system at each peer count, and print the comparison."""
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument("--data", type=Path, help="default: simulated turbines")
    parser.add_argument("--peers", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--steps", type=int, help="per turn; default: bladenet's")
    parser.add_argument("--repeats", type=int, default=3, help="each with a seed of its own")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    runs: dict[str, dict[str, list[dict[str, float]]]] = {}
    for peers in options.peers:
        by_system = runs.setdefault(str(peers), {system: [] for system in SYSTEMS})
        for seed in range(options.repeats):
            for system in SYSTEMS[:: -1 if seed % 2 else 1]:
                by_system[system].append(
                    extract_metrics(measure_system(system, build_settings(peers, seed, options)))
                )
                print(f"{peers:4} peers  {system:20}  {by_system[system][-1]}", file=sys.stderr)
    if options.json:
        print(json.dumps({**compare_systems(runs), "runs": runs}, indent=2))
    else:
        for name, by_peers in compare_systems(runs).items():
            print(f"{name.replace('_', ' ')}, by peers: {by_peers}")


if __name__ == "__main__":
    main()
