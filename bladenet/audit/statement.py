"""A statement of a federation's money for a range of rounds, as rows, CSV or JSON."""

import csv
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from bladenet.audit.contract import ContractAudit
from bladenet.audit.event_replay import MoneyMovement
from bladenet.errors import BadInput
from bladenet.incentives.accounts import Totals
from bladenet.incentives.correlation import Correlations, calculate_correlations
from bladenet.primitives.types import Address
from bladenet.spreadsheets import escape_formula

COLUMNS = (
    *("time", "transaction", "round", "address", "name"),
    *("role", "rule", "movement", "amount_wei", "gas"),
)


@dataclass(frozen=True, slots=True)
class MemberEarnings:
    """Wei credited to a member in each role, beside what it claimed in the same rounds."""

    owner: Address
    name: str
    worker: int
    validator: int
    miner: int
    cost: int
    contribution_ppm: int

    @property
    def total(self) -> int:
        """Wei credited in all roles."""
        return self.worker + self.validator + self.miner


@dataclass(frozen=True)
class AccountStatement:
    """The movements that lead from the `opening` to the `closing` totals. Round 0 is deployment."""

    first_round: int
    last_round: int
    opening: Totals
    closing: Totals
    lines: list[MoneyMovement]
    earners: list[MemberEarnings]
    fairness: dict[str, Correlations | None]  # Of earnings, with what the key names.
    names: Mapping[Address, str]

    @property
    def gas(self) -> int:
        """The gas of the transactions in `lines`, each counted once."""
        return sum({entry.transaction: entry.gas for entry in self.lines}.values())

    def to_rows(self) -> list[dict[str, str | int]]:
        """Return one row per movement, keyed by `COLUMNS`. Wei are strings, since floats would
        round.
        """
        return [
            {
                "time": f"{entry.time:%Y-%m-%dT%H:%M:%SZ}",
                "transaction": f"0x{entry.transaction.hex()}",
                "round": entry.round,
                "address": f"0x{entry.owner.hex()}",
                "name": self.names.get(entry.owner, ""),
                "role": entry.role,
                "rule": entry.rule,
                "movement": entry.movement,
                "amount_wei": str(entry.amount),
                "gas": entry.gas,
            }
            for entry in self.lines
        ]

    def to_csv(self) -> str:
        """Return the movements as CSV, between rows for the opening and the closing totals."""
        text = io.StringIO()
        writer = csv.DictWriter(text, COLUMNS)
        writer.writeheader()
        writer.writerows(_build_total_rows("opening", self.first_round, self.opening))
        writer.writerows(row | {"name": escape_formula(str(row["name"]))} for row in self.to_rows())
        writer.writerows(_build_total_rows("closing", self.last_round, self.closing))
        return text.getvalue()

    def to_json(self) -> dict[str, Any]:
        """Return the statement as a value for `json.dumps`."""
        return {
            "first_round": self.first_round,
            "last_round": self.last_round,
            "opening": _serialize_totals(self.opening),
            "closing": _serialize_totals(self.closing),
            "gas": self.gas,
            "earned": [_serialize_earnings(earner) for earner in self.earners],
            "fairness": {
                key: correlation and asdict(correlation)
                for key, correlation in self.fairness.items()
            },
            "lines": self.to_rows(),
        }


def build_statement(
    audit: ContractAudit,
    names: Mapping[Address, str] | None = None,
    first_round: int = 0,
    last_round: int | None = None,
) -> AccountStatement:
    """Build the statement of `audit` from `first_round` to `last_round` inclusive, or of all."""
    height, names = len(audit.headers), names or {}
    last_round = height if last_round is None else last_round
    if not 0 <= first_round <= last_round <= height:
        raise BadInput(f"rounds {first_round} to {last_round} are not a range within 0 to {height}")
    movements = [entry for entry in audit.lines if first_round <= entry.round <= last_round]
    earners = _collect_earnings(audit, names, movements, range(first_round, last_round + 1))
    # Members who neither claimed nor earned in these rounds would inflate the correlations.
    active_earners = [e for e in earners if e.total or e.cost or e.contribution_ppm]
    fairness_scores = calculate_fairness(
        [e.total for e in active_earners],
        [e.cost for e in active_earners],
        [e.contribution_ppm for e in active_earners],
    )
    opening = audit.rounds[first_round - 1].totals if first_round else Totals()
    closing = audit.rounds[last_round].totals
    return AccountStatement(
        first_round, last_round, opening, closing, movements, earners, fairness_scores, names
    )


def calculate_fairness(
    earnings: Sequence[int], cost: Sequence[int], contribution: Sequence[int]
) -> dict[str, Correlations | None]:
    """Correlate `earnings` with `cost`, `contribution` and their sum, each one value per member.

    For the sum, cost and contribution are each normalized to a total of one.
    """
    costs, contributions = sum(cost) or 1, sum(contribution) or 1
    combined = [c * contributions + q * costs for c, q in zip(cost, contribution, strict=True)]
    return {
        "cost": calculate_correlations(earnings, cost),
        "contribution": calculate_correlations(earnings, contribution),
        "cost_plus_contribution": calculate_correlations(earnings, combined),
    }


def _serialize_totals(totals: Totals) -> dict[str, str]:
    return {name: str(wei) for name, wei in (asdict(totals) | {"balance": totals.balance}).items()}


def _collect_earnings(
    audit: ContractAudit,
    names: Mapping[Address, str],
    movements: list[MoneyMovement],
    heights: range,
) -> list[MemberEarnings]:
    earned: Counter[tuple[Address, str]] = Counter()
    costs: Counter[Address] = Counter()
    shares: Counter[Address] = Counter()
    for entry in movements:
        if entry.movement == "credited":
            earned[entry.owner, entry.role] += entry.amount
    for height in heights:
        costs.update(audit.rounds[height].costs)
        shares.update(audit.rounds[height].shares_ppm)
    return [
        MemberEarnings(
            owner=member,
            name=names.get(member, ""),
            worker=earned[member, "worker"],
            validator=earned[member, "validator"],
            miner=earned[member, "miner"],
            cost=costs[member],
            contribution_ppm=shares[member],
        )
        for member in (admission.member for admission in audit.admissions)
    ]


def _serialize_earnings(earner: MemberEarnings) -> dict[str, str | int]:
    amounts = ("worker", "validator", "miner", "total", "cost")
    return {
        "address": f"0x{earner.owner.hex()}",
        "name": earner.name,
        **{f"{name}_wei": str(getattr(earner, name)) for name in amounts},
        "contribution_ppm": earner.contribution_ppm,
    }


def _build_total_rows(rule: str, height: int, totals: Totals) -> list[dict[str, str | int]]:
    return [
        {"round": height, "role": "total", "rule": rule, "movement": name, "amount_wei": wei}
        for name, wei in _serialize_totals(totals).items()
    ]
