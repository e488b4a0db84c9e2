"""Options that several commands share, and their conversion to settings."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from bladenet.errors import BadInput
from bladenet.incentives.payout_rules import DEFAULT_PAYOUT_RULE, PAYOUT_RULES
from bladenet.strategies import STRATEGIES
from bladenet.tasks import DEFAULT_TASK, TASKS


def _build_option(metavar: str, help_text: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help_text)


# Meanings and defaults are written out, since importing the settings would slow every --help.
Config = Annotated[Path | None, _build_option("FILE", "A TOML file of settings.")]
Assignments = Annotated[
    list[str] | None,
    _build_option("KEY=VALUE", "Any setting, such as steps=80. Repeat it for more.", "--set"),
]
ReaderAssignments = Annotated[
    list[str] | None,
    _build_option(
        "KEY=VALUE", "A setting on how to read your files, such as time_zone=UTC+1.", "--set"
    ),
]
PathAssignments = Annotated[
    list[str] | None,
    _build_option("KEY=PATH", "Where the run's data, test, events or mapping lie now.", "--set"),
]
Data = Annotated[
    Path | None,
    _build_option(
        "PATH",
        "A directory with a file per peer, one file with a turbine column, or a set of images. "
        "Default: simulated turbines.",
    ),
]
Test = Annotated[
    Path | None,
    _build_option("PATH", "Other files to test on. Default: the last fifth of each record."),
]
Label = Annotated[
    str | None, _build_option("COLUMN", "The column that holds 0 or 1. Default: icing.")
]
Ignore = Annotated[
    list[str] | None, _build_option("COLUMN", "A column to leave out. Repeat it for more.")
]
Events = Annotated[
    Path | None, _build_option("PATH", "Icing periods or an event log, in place of a label column.")
]
Mapping = Annotated[
    Path | None, _build_option("FILE", "A TOML file that says how to read your files.")
]
TaskName = Annotated[
    str | None,
    _build_option(
        "NAME",
        f"What to learn: {', '.join(TASKS)}, or your own module:object. Default: {DEFAULT_TASK}.",
    ),
]
Peers = Annotated[
    int | None,
    _build_option("N", "How many peers. Default: one per record, 10 simulated, or 5 for images."),
]
_TASK_ROUNDS = "".join(
    f", or {spec.defaults['rounds']} for {name}"
    for name, spec in TASKS.items()
    if "rounds" in spec.defaults
)
Rounds = Annotated[
    int | None, _build_option("N", f"The rounds to train. Default: 20{_TASK_ROUNDS}.")
]
Seed = Annotated[int | None, _build_option("N", "Fixes the keys, roles and training. Default: 0.")]
Roles = Annotated[
    str | None,
    _build_option(
        "W/V/M", "Workers, validators and miners, or random. Default: 5/3/2 of every ten."
    ),
]
DefenceName = Annotated[
    str | None,
    _build_option(
        "NAME", f"One of {', '.join(STRATEGIES)}, or module:object. Default: bladenet's."
    ),
]
Processes = Annotated[
    int | None, _build_option("N", "The processes that train. Default: one per core.")
]
Engine = Annotated[
    str | None,
    _build_option("local|ray", "Train on this machine or on a Ray cluster. Default: local."),
]
Device = Annotated[
    str | None,
    _build_option("auto|cpu|cuda", "Where models train. Default: a GPU if there is one."),
]
Incentive = Annotated[
    str | None,
    _build_option(
        "NAME", f"How updates are paid: {', '.join(PAYOUT_RULES)}. Default: {DEFAULT_PAYOUT_RULE}."
    ),
]
Budget = Annotated[
    str | None,
    _build_option("ETH", "The buyer's deposit. Default: the most that the run can cost."),
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Run = Annotated[Path, Argument(metavar="RUN", help="A run's directory.")]
Model = Annotated[Path, Argument(metavar="RUN", help="The directory of a run, a node or a model.")]
OptionalRun = Annotated[Path | None, Argument(metavar="RUN", help="A run's directory.")]
Rpc = Annotated[str | None, _build_option("URL", "The chain's RPC URL.")]
Contract = Annotated[
    str | None, _build_option("ADDRESS", "The federation's contract. With --rpc, it replaces RUN.")
]


def parse_address(text: str, option: str) -> bytes:
    """Parse `text`, the value of `option`, as an Ethereum address.

    Mixed case must be a valid checksum, because funds sent to a mistyped address are lost.
    """
    from eth_utils.address import is_checksum_address

    if not re.fullmatch(r"0x[0-9a-fA-F]{40}", text):
        # The text is not repeated: it may be a private key, or a URL that holds an API key.
        raise BadInput(f"{option} takes an address: 0x and 40 hexadecimal digits")
    if text[2:] not in (text[2:].lower(), text[2:].upper()) and not is_checksum_address(text):
        raise BadInput(f"{option} {text} fails its checksum; a character is mistyped")
    return bytes.fromhex(text[2:])


def resolve_target(
    run: Path | None, rpc: str | None, contract: str | None
) -> Path | tuple[str, bytes]:
    """Return `run`, or else `rpc` with the parsed `contract`; exactly one form must be given."""
    if run and not (rpc or contract):
        return run
    if rpc and contract and not run:
        return rpc, parse_address(contract, "--contract")
    raise BadInput("give either a RUN directory, or both --rpc and --contract")


def collect_raw_settings(
    context: typer.Context, excluded_options: Collection[str] = ()
) -> dict[str, Any]:
    """Merge the config file, options named like settings and `--set`, in rising precedence.

    Options named in `excluded_options` are ignored.
    """
    from bladenet.settings import Settings, read_raw_settings

    parameters = context.params
    options = {
        key: parameters[key]
        for key in parameters.keys() & Settings.model_fields.keys() - {*excluded_options}
    }
    config = Path(parameters["config"]) if parameters["config"] else None
    return read_raw_settings(config, options, parameters["assignments"] or ())
