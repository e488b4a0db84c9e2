"""Runs seeded fault schedules against the replica, and says how often each fault struck.

Exits with 1 if any has a finding. `--seed N` replays one, and shows its schedule and its chain.
"""

import argparse
import sys
import time
import traceback
from collections import Counter
from pprint import pprint

from msgspec.structs import asdict

from bladenet.experiments.faults.schedule import generate_schedule
from bladenet.experiments.faults.simulation import Simulation


def replay_schedule(seed: int, length: int) -> bool:
    """Run and print the schedule of `seed`, and return whether it has no finding."""
    schedule = generate_schedule(seed, length)
    print("settings:", schedule.settings.model_dump(exclude_defaults=True))
    pprint({key: value for key, value in vars(schedule).items() if key != "settings"}, width=120)
    simulation = Simulation(schedule)
    outcome = simulation.run()
    names_by_address = {
        key.address: f"owner {peer_index}" for peer_index, key in enumerate(simulation.keys)
    }
    for step in simulation.environment.contract.steps:
        values = asdict(step.event)
        caller = names_by_address.get(step.transaction.sender, "the buyer")
        when = " ".join(f"{key} {values[key]}" for key in ("height", "attempt") if key in values)
        about = names_by_address.get(values.get("member", b""), when)
        print(f"{step.transaction.time:6} s  {step.event.name:10} {about:20} by {caller}")
    pprint(dict(outcome.event_counts))
    for finding in outcome.findings:
        print(
            finding.rule,
            finding.height,
            names_by_address.get(finding.peer or b"", ""),
            finding.detail,
        )
    return not outcome.findings


def run_schedules(seeds: range, length: int) -> bool:
    """Run the schedules of `seeds`, print fault counts, and return whether all passed."""
    times, schedules, attempts = Counter[str](), Counter[str](), Counter[tuple[int, int]]()
    failed, started = [], time.process_time()
    for seed in seeds:
        try:
            outcome = Simulation(generate_schedule(seed, length)).run()
        except Exception:
            failed.append(seed)
            print(f"seed {seed}: {traceback.format_exc(limit=-3)}", flush=True)
            continue
        times.update(outcome.event_counts)
        schedules.update(outcome.event_counts.keys())
        attempts[outcome.allowed_attempts, outcome.max_attempts] += 1
        if outcome.findings:
            failed.append(seed)
            print(
                f"seed {seed}:", *sorted({finding.rule for finding in outcome.findings}), flush=True
            )
    print(f"{'':50}{'schedules':>10}{'times':>10}")
    for name in sorted(times):
        print(f"{name:50}{schedules[name]:10}{times[name]:10}")
    for (allowed, max_attempts), count in sorted(attempts.items()):
        print(
            f"after healing, at most {max_attempts} of {allowed} allowed attempts: {count} "
            "schedules"
        )
    seconds_per_schedule = (time.process_time() - started) / len(seeds)
    print(
        f"{len(seeds)} schedules, {seconds_per_schedule:.2f} s of CPU each; failing seeds: "
        f"{failed or 'none'}"
    )
    return not failed


def main() -> None:
    """Run a range of schedules, or replay one; exit with 1 on a finding."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--length", type=int, default=1, help="makes the faults last longer")
    options = parser.parse_args()
    if min(options.schedules, options.length) < 1 or min(options.first, options.seed or 0) < 0:
        parser.error("seeds start at 0, and --schedules and --length at 1")
    seeds = range(options.first, options.first + options.schedules)
    passed = (
        run_schedules(seeds, options.length)
        if options.seed is None
        else replay_schedule(options.seed, options.length)
    )
    sys.exit(not passed)


if __name__ == "__main__":
    main()
