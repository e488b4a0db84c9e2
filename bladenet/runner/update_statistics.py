"""Counts each peer's update statuses, and builds the statistics of summary.json."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from bladenet.consensus.entitlement import calculate_client_shares
from bladenet.consensus.ledger import LedgerState
from bladenet.consensus.voting import UpdateDecision, UpdateStatus
from bladenet.incentives.contribution import to_ppm
from bladenet.incentives.parameters import PPM, WorkKind
from bladenet.primitives.types import Address


class UpdateStatistics:
    """Counts update statuses by worker.

    An assigned worker that submits nothing counts as rejected, unless its policy makes it `idle`.
    """

    def __init__(self, hostile: Collection[Address], idle: Collection[Address]) -> None:
        self._hostile, self._idle = hostile, idle
        self._status_counts: defaultdict[Address, Counter[UpdateStatus]] = defaultdict(Counter)
        self._allocation_sums_ppm: Counter[Address] = Counter()

    def record_decisions(self, decisions: Iterable[UpdateDecision]) -> None:
        """Count the `decisions` of one block."""
        for decision in decisions:
            if decision.worker not in self._idle:
                self._status_counts[decision.worker][decision.fate] += 1
            if decision.portion:
                self._allocation_sums_ppm[decision.worker] += to_ppm(decision.portion)

    def build_summary(
        self,
        ledger: LedgerState,
        names: Mapping[Address, str],
        earned: Mapping[Address, Mapping[WorkKind, int]],
    ) -> dict[str, Any]:
        """Return the summary's updates, pay and members. `earned` is wei by work type."""
        honest = [peer for peer in names if peer not in self._hostile]
        honest_counts, hostile_counts = (
            sum((self._status_counts[peer] for peer in group), Counter[UpdateStatus]())
            for group in (honest, self._hostile)
        )

        shares = calculate_client_shares(ledger.genesis, ledger.reputations)

        def format_mean_pay(group: Collection[Address]) -> str:
            return str(sum(earned[peer][WorkKind.UPDATE] for peer in group) // (len(group) or 1))

        return {
            "peers": len(ledger.genesis.by_address),
            "rounds": ledger.height,
            "head": f"0x{ledger.head.hex()}",
            "model_digest": f"0x{ledger.model.hex()}",
            "updates": {
                "honest": honest_counts.total(),
                "honest_rejected": honest_counts[UpdateStatus.REJECTED],
                "honest_pruned": honest_counts[UpdateStatus.PRUNED],
                "honest_held": honest_counts[UpdateStatus.HELD],
                "hostile": hostile_counts.total(),
                "hostile_accepted": hostile_counts.total() - hostile_counts[UpdateStatus.REJECTED],
                "hostile_aggregated": hostile_counts[UpdateStatus.AGGREGATED],
            },
            "pay": {
                "honest_mean_wei": format_mean_pay(honest),
                "hostile_mean_wei": format_mean_pay(self._hostile),
            },
            "members": [
                self._summarize_member(ledger, peer, name, earned[peer])
                | (self._summarize_client(ledger, peer, shares[peer]) if peer in shares else {})
                for peer, name in names.items()
            ],
        }

    def _summarize_client(
        self, ledger: LedgerState, client: Address, share_ppm: int
    ) -> dict[str, Any]:
        return {
            "share": share_ppm / PPM,
            "received": self._allocation_sums_ppm[client] // (ledger.height or 1) / PPM,
            "model_digest": f"0x{ledger.get_model_digest(client).hex()}",
        }

    def _summarize_member(
        self, ledger: LedgerState, peer: Address, name: str, earned: Mapping[WorkKind, int]
    ) -> dict[str, Any]:
        return {
            "name": name,
            "address": f"0x{peer.hex()}",
            "hostile": peer in self._hostile,
            "idle": peer in self._idle,
            "suspended": bool(ledger.reputations[peer].suspended_through),
            "influence": ledger.reputations[peer].calculate_influence(ledger.genesis.rules) / PPM,
            "updates": self._status_counts[peer].total(),
            "aggregated": self._status_counts[peer][UpdateStatus.AGGREGATED],
            "update_pay_wei": str(earned[WorkKind.UPDATE]),
            "fees_wei": str(earned[WorkKind.BALLOT] + earned[WorkKind.PROPOSAL]),
        }
