"""Compiles contracts/ into the files that bladenet and its tests load.

A changed federation contract becomes a new version beside the earlier ones, which audits still
need. To redo a version that has not been released, delete its file first.

With --check it writes nothing, and fails if those files differ from the source.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import solcx

ROOT = Path(__file__).resolve().parent.parent
CONTRACTS_DIRECTORY = ROOT / "contracts"
VERSIONS_DIRECTORY = ROOT / "bladenet/chain/compiled"
HARNESSES_DIRECTORY = ROOT / "tests/chain/compiled"
OUTPUTS = [
    "abi",
    "evm.bytecode.object",
    "evm.deployedBytecode.object",
    "evm.deployedBytecode.immutableReferences",
]
SETTINGS = {
    "evmVersion": "shanghai",  # Ganache's newest fork.
    "viaIR": True,
    "optimizer": {"enabled": True, "runs": 100_000},
    "metadata": {"bytecodeHash": "none"},  # So that a comment does not change the bytecode.
    "outputSelection": {"Federation.sol": {"*": OUTPUTS}, "test/Harness.sol": {"*": OUTPUTS}},
}


def compile_all() -> dict[Path, str]:
    """Compile the contracts, and return each artifact's JSON by path. Exit on a warning."""
    subprocess.run(["npm", "ci", "--silent"], cwd=CONTRACTS_DIRECTORY, check=True)
    files = [*CONTRACTS_DIRECTORY.glob("*.sol"), *CONTRACTS_DIRECTORY.glob("test/*.sol")]
    sources = {
        f.relative_to(CONTRACTS_DIRECTORY).as_posix(): {"content": f.read_text()} for f in files
    }
    output = solcx.compile_standard(
        {"language": "Solidity", "sources": sources, "settings": SETTINGS},
        solc_binary=CONTRACTS_DIRECTORY / "solc-shim.cjs",
    )
    warnings = [
        warning["formattedMessage"]
        for warning in output.get("errors", [])
        if not warning.get("sourceLocation", {}).get("file", "").startswith("@openzeppelin/")
    ]
    if warnings:
        sys.exit("\n".join(warnings))
    federation = _serialize_artifact(output["contracts"]["Federation.sol"]["Federation"])
    harnesses = output["contracts"]["test/Harness.sol"]
    return {select_version_file(federation, VERSIONS_DIRECTORY): federation} | {
        HARNESSES_DIRECTORY / f"{name}.json": _serialize_artifact(compiled)
        for name, compiled in harnesses.items()
    }


def select_version_file(artifact: str, directory: Path) -> Path:
    """Return the latest version's path in `directory` if it holds `artifact`, or else the next."""
    count = len(list(directory.glob("Federation-*.json")))
    latest = directory / f"Federation-{count}.json"
    if count:
        if latest.read_text() == artifact:
            return latest
        abi = json.loads(artifact)["abi"]
        for entry in json.loads(latest.read_text())["abi"]:
            if entry not in abi and entry["type"] != "constructor":
                sys.exit(f"{entry['name']} must stay as in {latest.name}: one ABI reads them all")
    return directory / f"Federation-{count + 1}.json"


def _serialize_artifact(compiled: dict[str, Any]) -> str:
    runtime = compiled["evm"]["deployedBytecode"]
    artifact = {
        "abi": compiled["abi"],
        "bytecode": compiled["evm"]["bytecode"]["object"],
        "runtime": runtime["object"],
        # Offsets of the 32-byte words in the runtime that the constructor fills in.
        "immutables": sorted(
            reference["start"]
            for references in runtime["immutableReferences"].values()
            for reference in references
        ),
    }
    return json.dumps(artifact, separators=(",", ":")) + "\n"


def main() -> None:
    """Write the artifacts or, with --check, verify that they are current."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    for path, text in compile_all().items():
        if not check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(
                f"{path} is missing or differs from its source; run scripts/build_contracts.py"
            )


if __name__ == "__main__":
    main()
