"""The result of an audit of a ledger, a contract or both."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from bladenet.audit.contract import ContractAudit
from bladenet.audit.findings import Finding
from bladenet.audit.ledger import LedgerAudit
from bladenet.incentives.accounts import Account, Totals
from bladenet.incentives.parameters import WorkKind
from bladenet.primitives.signing import Domain
from bladenet.primitives.types import Address, Digest

WORK_BY_ROLE = {"worker": WorkKind.UPDATE, "validator": WorkKind.BALLOT, "miner": WorkKind.PROPOSAL}


@dataclass
class AuditReport:
    """The findings, checks and trust assumptions of an audit, with the earnings that it derived.

    `earned` is wei by member and work. `model` is the digest after the last final block.
    """

    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    trusted: list[str] = field(default_factory=list)
    names: Mapping[Address, str] = field(default_factory=dict)
    earned: Mapping[Address, Mapping[WorkKind, int]] = field(default_factory=dict)
    accounts: Mapping[Address, Account] = field(default_factory=dict)
    totals: Totals = field(default_factory=Totals)
    height: int = 0
    not_replayed: int = 0  # The oldest blocks, whose updates the owner has deleted.
    model: Digest | None = None
    money: ContractAudit | None = None
    domain: Domain | None = None
    cards: list[dict[str, Any]] = field(default_factory=list)  # Those in the audited directory.
    has_all_cards: bool = False  # A run writes every card; in a federation each node has its own.
    requires_signed_cards: bool = False  # As the genesis says.

    def add_money(self, money: ContractAudit) -> None:
        """Merge the findings, totals and earnings of the contract audit `money`."""
        self.money, self.totals, self.height = money, money.totals, len(money.headers)
        self.model = money.headers[-1].model if money.headers else money.initial_model
        self.accounts, self.domain = money.accounts, money.domain
        self.findings += money.findings
        self.trusted += money.trusted
        self.checked.append(
            f"the bytecode, and every payout of {self.height} rounds against events and balances"
        )
        earned = {
            admission.member: dict.fromkeys(WORK_BY_ROLE.values(), 0)
            for admission in money.admissions
        }
        for line in money.lines:
            if line.movement == "credited":
                earned[line.owner][WORK_BY_ROLE[line.role]] += line.amount
        self.earned = earned

    def add_ledger(self, replayed: LedgerAudit) -> None:
        """Merge the findings and checks of the ledger audit `replayed` into this report."""
        self.findings += replayed.findings
        self.not_replayed, self.domain = replayed.pruned_height, replayed.state.domain
        self.requires_signed_cards = replayed.state.genesis.signed_cards is True
        self.checked.append(
            f"signatures, roles, seals, tallies and contributions in {len(replayed.blocks)} "
            f"blocks, and the aggregation of {replayed.reaggregated_count}"
        )
        self.trusted.append("each validator's scores, since only it has the data behind them")
        if replayed.pruned_height:
            self.trusted.append(
                f"the aggregation of blocks 1 to {replayed.pruned_height}: "
                "their updates were deleted, "
                "so they were not replayed"
            )

    def to_json(self) -> dict[str, Any]:
        """Return the report as `bladenet audit --json` prints it, with wei as decimal strings."""
        totals = ("funded", "staked", "credited", "withdrawn", "refunded", "slashed")
        return {
            "ok": not self.findings,
            "findings": [
                {
                    "round": f.height,
                    **self._describe_owner(f.peer),
                    "rule": f.rule,
                    "detail": f.detail,
                }
                for f in self.findings
            ],
            "rounds": self.height,
            "rounds_not_replayed": self.not_replayed,
            "closed": self.money and self.money.closed,
            "model_digest": self.model and f"0x{self.model.hex()}",
            **{
                key: str(getattr(self.totals, key)) for key in (*totals, "unpaid_debt", "in_escrow")
            },
            "earned": [
                self._describe_owner(member)
                | {f"{key}_wei": str(wei) for key, wei in amounts.items()}
                for member, amounts in self.earnings()
            ],
            "endorsements": [
                {"round": height, "addresses": [f"0x{signer.hex()}" for signer in signers]}
                for height, signers in (self.money.endorsers if self.money else {}).items()
            ],
            "checked": self.checked,
            "trusted": self.trusted,
        }

    def earnings(self) -> Iterator[tuple[Address, dict[str, int]]]:
        """Yield each member's wei by role and in total, the part not withdrawn, and its unpaid
        claims.
        """
        members = dict.fromkeys([*self.names, *self.earned])  # Those with names first.
        for member in filter(self.earned.__contains__, members):
            account, by_work = self.accounts.get(member, Account()), self.earned[member]
            by_role = {role: by_work[work] for role, work in WORK_BY_ROLE.items()}
            outstanding = {"not_withdrawn": account.credit, "unpaid_debt": account.queues.debt}
            yield member, {**by_role, "total": sum(by_role.values()), **outstanding}

    def _describe_owner(self, address: Address | None) -> dict[str, str | None]:
        if address is None:
            return {"address": None, "name": None}
        return {"address": f"0x{address.hex()}", "name": self.names.get(address)}
