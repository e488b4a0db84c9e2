"""Measures the contract and its audit. From the repository's root:

python -m scripts.bench_chain gas     # gas of each call, against the number of members
python -m scripts.bench_chain run     # CPU time of a whole run's transactions
python -m scripts.bench_chain audit   # time of the event audit against the number of rounds
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from bladenet.chain.local import LocalChain
from bladenet.incentives.parameters import PayoutRule
from bladenet.runner.settlement import open_settlement_backend
from scripts.support.federations import ETHER, generate_blocks, make_deployment
from scripts.support.gas import CAPS_PERCENT, measure_gas_by_call

AUDITED_ROUNDS = (125, 250, 500, 1000)


def benchmark_gas(chain: LocalChain, options: argparse.Namespace) -> None:
    """Print the gas of each call on `chain`, for each count in `options.members`."""
    print("members  rule     cap     call         transactions      maximum       total")
    for members in options.members or (10, 100, 1000):
        for rule in (PayoutRule.FLI, PayoutRule.COMPUTE):
            for cap in CAPS_PERCENT:
                for call, used in measure_gas_by_call(chain.url, members, rule, cap).items():
                    case = f"{members:7}  {rule.name.lower():7}  {cap:6}  {call:11}"
                    print(f"{case}  {len(used):12}  {max(used):11,}  {sum(used):10,}", flush=True)


def benchmark_run(chain: LocalChain, options: argparse.Namespace) -> None:
    """Print the CPU time of each stage of a run's transactions on `chain`."""
    [members] = options.members or [10]
    deployment = make_deployment(
        "run", members, 1000 * ETHER, rounds=options.rounds, round_cap=10 * ETHER
    )
    endorsed, chain_process = list(generate_blocks(deployment)), psutil.Process(chain.pid)
    total_chain_seconds = total_python_seconds = 0.0

    def time_step(name: str, step: Callable[[], object]) -> None:
        nonlocal total_chain_seconds, total_python_seconds
        started = time.process_time()
        step()
        python_seconds = time.process_time() - started
        chain_seconds = _read_cpu_seconds(chain_process) - total_chain_seconds
        total_chain_seconds += chain_seconds
        total_python_seconds += python_seconds
        print(f"  {name:20}  {chain_seconds:5.2f}  {python_seconds:6.2f}")

    print(f"CPU seconds for {members} members and {options.rounds} rounds on {chain.kind}")
    print(f"  {'':20}  chain  Python")
    time_step("start and imports", lambda: open_settlement_backend(chain, deployment))
    backend = open_settlement_backend(chain, deployment)
    time_step("founding and stakes", backend.deploy_contract)
    time_step("rounds", lambda: [backend.finalise_block(*block) for block in endorsed])
    time_step("closing", backend.close)
    time_step(
        "withdrawals", lambda: backend.withdraw_funds([*deployment.members, deployment.buyer])
    )
    time_step("stop", chain.close)
    peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024
    total_seconds = total_chain_seconds + total_python_seconds
    print(f"  {total_seconds:.2f} in all; the chain's peak memory was {peak_mb} MB")


def benchmark_audit(chain: LocalChain, options: argparse.Namespace) -> None:
    """Print the time of the event audit on `chain`, at each of `AUDITED_ROUNDS`."""
    from bladenet.audit.contract import audit_contract
    from bladenet.chain.contract_settlement import ContractSettlement

    deployment = make_deployment(
        "audit", members=10, budget=1000 * ETHER, rounds=AUDITED_ROUNDS[-1]
    )
    backend = ContractSettlement(chain.url, deployment)
    backend.deploy_contract()
    print("rounds  seconds  ms per round  of which Python's CPU")
    for header, endorsements in generate_blocks(deployment):
        backend.finalise_block(header, endorsements)
        if header.height in AUDITED_ROUNDS:
            started, python_seconds = time.perf_counter(), time.process_time()
            audited = audit_contract(chain.url, backend.federation.address)
            seconds = time.perf_counter() - started
            python_seconds = time.process_time() - python_seconds
            assert not audited.findings
            rounds = len(audited.headers)
            per_round = f"{1000 * seconds / rounds:12.1f}  {1000 * python_seconds / rounds:21.1f}"
            print(f"{rounds:6}  {seconds:7.2f}  {per_round}", flush=True)


def _read_cpu_seconds(chain_process: psutil.Process) -> float:
    if not chain_process.is_running():
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        return ended.ru_utime + ended.ru_stime
    return sum(
        p.cpu_times().user + p.cpu_times().system
        for p in (chain_process, *chain_process.children())
    )


def main() -> None:
    """Start a local chain, and run the benchmark that the command line names."""
    benchmarks = {"gas": benchmark_gas, "run": benchmark_run, "audit": benchmark_audit}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--chain", choices=("anvil", "ganache"), default="anvil")
    parser.add_argument("--members", type=int, nargs="+", help="for gas; one number for run")
    parser.add_argument("--rounds", type=int, default=20, help="for run")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalChain(options.chain, Path(directory)) as chain,
    ):
        benchmarks[options.benchmark](chain, options)


if __name__ == "__main__":
    main()
