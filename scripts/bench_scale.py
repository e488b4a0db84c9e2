"""Runs ever more small peers on Ganache, and prints what a round costs in time, bytes and gas.

Each peer is a simulated turbine with as many rows, whatever their number.
"""

import argparse
import json
import tempfile
from pathlib import Path

from measuring import measure_run

from bladenet.chain.rpc import RpcClient
from bladenet.runner.stored_chain import open_stored_chain
from bladenet.storage.run_directory import RunDirectory

SMALL_PEERS = {"rounds": 5, "simulated_days": 15, "steps": 4}


def read_gas_by_block(run_directory: RunDirectory) -> list[int]:
    """Return the gas of each block of a run; a local chain mines one transaction per block."""
    with open_stored_chain(run_directory, copy=True) as (chain, _):
        rpc = RpcClient(chain.url)
        numbers = range(1, rpc.get_block_number() + 1)
        blocks = (rpc.request("eth_getBlockByNumber", hex(number), False) for number in numbers)
        return [int(block["gasUsed"], 16) for block in blocks]


def main() -> None:
    """Run each peer count, and print its costs as a line of JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, nargs="+", default=[10, 100, 1000])
    for peers in parser.parse_args().peers:
        with tempfile.TemporaryDirectory() as temporary_directory:
            run_directory = RunDirectory(Path(temporary_directory, "run"))
            cost = measure_run({"peers": peers, **SMALL_PEERS}, run_directory.path)
            gas, rounds = read_gas_by_block(run_directory), cost.summary["rounds"]
            tensors = sum(
                file.stat().st_size for file in (run_directory.path / "tensors").iterdir()
            )
            metrics = {
                "peers": peers,
                "seconds": round(cost.seconds, 1),
                "seconds_per_round": cost.summary["seconds_per_round"],
                "peak_gb": round(cost.peak_bytes / 1e9, 2),
                "tensor_bytes_per_round": tensors // rounds,
                "ledger_bytes_per_round": (run_directory.path / "ledger.sqlite").stat().st_size
                // rounds,
                "gas": sum(gas),
                "dearest_transaction": max(gas),
                "mcc": round(cost.summary["test"]["mcc"], 3),
            }
            print(json.dumps(metrics), flush=True)


if __name__ == "__main__":
    main()
