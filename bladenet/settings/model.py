"""The settings of a run, with their defaults, limits and meanings."""

from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, model_validator

from bladenet.errors import BadInput
from bladenet.incentives.parameters import MAX_ACCOUNTS
from bladenet.incentives.payout_rules import DEFAULT_PAYOUT_RULE, PAYOUT_RULES, PayoutRuleSpec
from bladenet.settings.fair import FairSettings
from bladenet.settings.fields import (
    ColumnNames,
    CoverageEnd,
    Encoding,
    Ether,
    NumberList,
    SettingsTable,
    StringList,
    Units,
)
from bladenet.settings.games import ComputeSettings, CrowdSettings
from bladenet.settings.gant import GantSettings
from bladenet.settings.images import ClassifySettings, DetectSettings, ImageSettings
from bladenet.tasks import DEFAULT_TASK, TASKS, TaskSpec, get_task_spec

if TYPE_CHECKING:
    PayoutRuleName = str
else:
    PayoutRuleName = Literal[*PAYOUT_RULES]

MIN_PEERS = 3  # A worker, a validator and a miner.
MAX_PEERS = MAX_ACCOUNTS
SIMULATED_PEER_COUNT = 10
FIRST_BUYER = "buyer"
PATH_KEYS = ("data", "test", "mapping", "events")
# How one owner's files are read. A federation shares none of these.
READER_KEYS = (
    *PATH_KEYS, "label", "ignore", "columns", "units", "missing", "date_format", "time_zone",
    "encoding", "events_until", "blank_turbine", "icing_codes", "unknown_codes", "weak_labels",
)  # fmt: skip
RECORD_KEYS = ("task", "channels", "step_seconds")  # All members must agree on these.


class Deposit(SettingsTable):
    """A payment of `ether` into escrow by `buyer`, after round `after_round`."""

    buyer: str = FIRST_BUYER
    ether: Annotated[Ether, Field(gt=0)]
    after_round: int = Field(default=0, ge=0)


class Settings(SettingsTable):
    """The validated settings of a run."""

    # Data
    task: str = DEFAULT_TASK
    """What to learn: `icing` from turbine records, `series` from any labelled sensor table,
    `detect` or `classify` from images, or your own task as `module:object`."""
    data: Path | None = None
    """A directory with a file for each peer, or one file with a turbine column. By default,
    simulated turbines."""
    test: Path | None = None
    """Other files to test on. By default, the last fifth of each record, or a fifth of the
    images or samples."""
    label: str = "icing"
    """The column that holds 0 or 1."""
    ignore: StringList = ()
    """Columns to leave out."""
    mapping: Path | None = None
    """A TOML file that holds any of the settings from `label` to `weak_labels`."""
    columns: ColumnNames = ()
    """A table that names the column of a channel, of `time` or of `turbine`, where that is not
    recognised."""
    units: Units = ()
    """A table that gives the unit of a channel or a column, where that is not recognised."""
    missing: NumberList = ()
    """Further numbers that stand for a blank."""
    date_format: str | None = None
    """A strftime pattern, for dates whose day and month could be swapped."""
    time_zone: str | None = None
    """The zone of times that carry none, such as `Europe/Oslo` or `UTC+1`. By default, UTC."""
    encoding: Encoding | None = None
    """The encoding of text files, such as `cp1257` or `big5`. By default, it is detected."""
    events: Path | None = None
    """A file or directory of icing periods, or an event log, in place of a label column."""
    events_until: CoverageEnd | None = None
    """The date or time up to which `events` is complete, such as `2024-03-31`, or `ongoing` if
    it is kept up to date. Later rows are unlabelled. By default, the time of its last entry."""
    blank_turbine: Literal["above", "all"] = "above"
    """What a blank turbine cell in `events` means: the turbine in the cell above, or all."""
    icing_codes: StringList = ()
    """The codes in the event log that mean icing."""
    unknown_codes: StringList = ()
    """The codes during which nobody knows whether there was ice."""
    weak_labels: bool = False
    """Labels the rows by the power-curve rule of IEA Wind Task 19."""
    channels: Annotated[StringList, Field(min_length=1)] | None = None
    """The model's inputs, in order; one that a record lacks is blank. By default, those in the
    data."""
    step_seconds: int = Field(default=600, ge=1, le=86_400)
    """For `icing`, finer records are averaged to this step."""
    simulated_days: int = Field(default=120, ge=5, le=3650)
    """The length of each simulated record."""
    images: ImageSettings = ImageSettings()

    # Training
    head: Literal["linear", "cluster"] = "linear"
    """The sensor model's last layer. `cluster` is the BLADE paper's, with a centre per class."""
    attention: Literal["blade", "none", "se", "eca", "cbam", "gc"] = "blade"
    """The sensor model's attention block. The others are those that BLADE is compared with."""
    loss: Literal["balanced", "published"] = "balanced"
    """The sensor model's loss. `balanced` averages over classes, and `published` over samples."""
    window: int = Field(default=16, ge=2, le=1024)
    """The rows that the sensor model sees at once."""
    steps: int = Field(default=40, ge=1, le=10**6)
    """The optimiser's steps in one update."""
    batch_size: int = Field(default=64, ge=4, le=8192)
    """The samples in one step."""
    learning_rate: float = Field(default=0.002, gt=0, le=1)
    """The rate in the first round. It decays to a tenth by the last."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The arithmetic of training. `auto` takes bfloat16 where the CPU has it."""
    detect: DetectSettings = DetectSettings()
    classify: ClassifySettings = ClassifySettings()

    # Rounds and the vote
    peers: int | None = Field(default=None, ge=MIN_PEERS, le=MAX_PEERS)
    """From 3 to 1,024. By default one for each record, 5 for images, and 10 for simulated
    turbines or your own task."""
    rounds: int = Field(default=20, ge=1, le=10**6)
    """The rounds to train. The contract fixes them at the start."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Fixes the keys, the roles, the training and the simulator."""
    roles: str | None = None
    """The workers, validators and miners in a round, or `random` for new counts in each. By
    default, `5/3/2` of every ten peers."""
    committee: int = Field(default=5, ge=1)
    """The most validators that vote on one update."""
    consensus: Literal["pos", "pow"] = "pos"
    """Whether proof of stake or proof of work picks the miner that seals a block."""
    difficulty: int = Field(default=12, ge=1, le=28)
    """The leading zero bits that `pow` asks for."""
    defence: str = "default"
    """How updates are judged and combined: a defence's name, or `module:object`."""
    threshold: float | None = Field(default=None, ge=0, le=100)
    """The vote threshold: the percentage points of quality that an update may cost a validator.
    By default 15, and 1 under the defence `published`."""
    loss_margin: float = Field(default=0.5, ge=0, le=1000)
    """How far an update may raise a validator's loss."""
    veto_margin: float = Field(default=0.1, ge=0, le=1000)
    """How far a block may raise a peer's loss above its best, before it withholds its signature."""
    prune_below: float = Field(default=-0.005, ge=-1000, le=0)
    """The gain, or fall in the validators' loss, that a proven worker's update needs."""
    proving_gain: float = Field(default=0.003, ge=-1000, le=1000)
    """The influence that proves a worker. Until then, each of its updates needs this gain."""
    max_update_length: float | None = Field(default=None, gt=0)
    """Longer updates are shortened. By default it follows from the model and `steps`."""
    max_cosine: float | None = Field(default=None, gt=0, le=2)
    """An update that is more like another's than this is a copy. By default 0.95, or what
    your own task sets."""
    validation_rows: int = Field(default=256, ge=2, le=10**6)
    """The samples of its own on which a peer scores models."""
    transport: Literal["local", "grpc"] = "local"
    """`grpc` runs each peer as a node of its own, on loopback."""
    round_seconds: int | None = Field(default=None, ge=1, le=10**6)
    """The time for a round's first attempt. By default 120, or more if a game's work or a
    chain's confirmations need it."""
    pause_seconds: int = Field(default=0, ge=0, le=10**7)
    """The minimum time between rounds."""

    # Money
    chain: Literal["ganache", "anvil", "none", "remote"] = "ganache"
    """Where pay is settled; `none` is in memory. An RPC URL is recorded as `remote`, because it
    may hold a secret."""
    confirmations: int | None = Field(default=None, ge=0, le=1000)
    """The chain blocks that nodes let pass before they believe an event. By default 12, and 0 on
    the chain ids 1337 and 31337."""
    incentive: PayoutRuleName = DEFAULT_PAYOUT_RULE
    """The rule by which updates are paid."""
    contribution: Literal[
        "influence", "size", "variety", "blend", "standalone", "dynamic", "gant"
    ] = "influence"
    """How a peer's contribution is measured. Under `model-fair` the default is `standalone`."""
    fli: Literal["capped", "published"] = "capped"
    """`capped` pays at most what is owed. `published` spends each round's whole cap."""
    budget: Annotated[Ether, Field(gt=0)] | None = None
    """The first buyer's deposit. By default, the most that the run can cost."""
    deposits: tuple[Deposit, ...] = ()
    """More deposits, as tables of `buyer` (a name), `ether` and `after_round` (0 is the start)."""
    round_cap: Annotated[Ether, Field(gt=0)] | None = None
    """The most that one round pays out. By default, all deposits divided by `rounds`."""
    stake: Annotated[Ether, Field(gt=0)] = Decimal(1)
    """What each member locks up, and loses if it signs two conflicting messages."""
    reward: Ether = Decimal("0.02")
    """Under `fli`, what each turn as a worker adds to the pool that workers share."""
    full_reward_gain: float = Field(default=0.008, ge=1e-6, le=1000)
    """Under `influence`, the fall in loss that earns one `reward`."""
    worker_fee: Ether = Decimal("0.0002")
    """Under `fli`, the fixed pay for an aggregated update."""
    validator_fee: Ether = Decimal("0.001")
    """The fee for a ballot in a final block."""
    miner_fee: Ether = Decimal("0.001")
    """The fee for sealing a final block."""
    game_unit: Annotated[Ether, Field(gt=0, le=1)] = Decimal("0.001")
    """The ether that one unit of money in `crowd` or `compute` is worth."""
    crowd: CrowdSettings = CrowdSettings()
    compute: ComputeSettings = ComputeSettings()
    fair: FairSettings = FairSettings()
    gant: GantSettings = GantSettings()
    withdraw: bool = True
    """Whether everyone withdraws at the end of the run."""

    # Experiments
    attack: str | None = None
    """What hostile peers do: an attack's name, or `module:object`."""
    attackers: float = Field(default=0, ge=0, le=1)
    """The share of peers that are hostile, from 0 to 1."""
    imbalance: float | None = Field(default=None, ge=1, le=10**6)
    """Drops icing events from each peer's training rows, down to this many normal rows for each
    iced one."""
    ice_free: float = Field(default=0, ge=0, lt=1)
    """The share of peers whose training rows lose all icing."""

    # This machine
    processes: int | None = Field(default=None, ge=1, le=1024)
    """The processes that train. By default, one for each core. It never changes the result."""
    engine: Literal["local", "ray"] = "local"
    """`ray` runs the same jobs on a Ray cluster."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where models train. `auto` takes a GPU if torch finds one."""

    @model_validator(mode="before")
    @classmethod
    def _apply_task_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        task = str(values.get("task", DEFAULT_TASK))
        if task not in TASKS and ":" not in task:
            raise BadInput(f"task = {task}: choose from {', '.join(TASKS)}, or give module:object")
        defaults = dict(get_task_spec(task).defaults)
        if values.get("defence") == "published":  # Its T is part of what was published.
            defaults.pop("threshold", None)
        if payout_rule := PAYOUT_RULES.get(str(values.get("incentive", DEFAULT_PAYOUT_RULE))):
            defaults.update(payout_rule.setting_defaults)
        return defaults | values

    @property
    def payout_rule(self) -> PayoutRuleSpec:
        """The payout rule that `incentive` names."""
        return PAYOUT_RULES[self.incentive]

    @property
    def task_spec(self) -> TaskSpec:
        """The `TaskSpec` of `task`."""
        return get_task_spec(self.task)

    @property
    def vote_threshold(self) -> float:
        """The vote threshold T in points. BLADE's 1 is for plain accuracy, which varies less."""
        default = 1 if self.defence == "published" else 15
        return default if self.threshold is None else self.threshold
