"""Reads the roles, votes and decisions of each round from a stored ledger."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from bladenet.consensus.ledger import LedgerState
from bladenet.consensus.membership import Member
from bladenet.consensus.role_assignment import RoleAssignment
from bladenet.consensus.voting import UpdateDecision, UpdateStatus
from bladenet.incentives.parameters import PPM
from bladenet.primitives.protocol_errors import ProtocolError
from bladenet.primitives.types import Address, Digest
from bladenet.storage.block_store import BlockStore
from bladenet.storage.database import DamagedLedger
from bladenet.storage.replay import replay_blocks


@dataclass(frozen=True)
class RoundRecord:
    """The members, roles, proposer and update decisions of one final block."""

    digest: Digest
    members: dict[Address, Member]
    assignment: RoleAssignment
    proposer: Address
    decisions: dict[Address, UpdateDecision]

    @cached_property
    def status_counts(self) -> Counter[UpdateStatus]:
        """The number of submitted updates with each status."""
        return Counter(
            decision.fate
            for decision in self.decisions.values()
            if decision.update or decision.votes
        )

    @property
    def accepted_count(self) -> int:
        """The number of submitted updates that were not rejected."""
        return self.status_counts.total() - self.status_counts[UpdateStatus.REJECTED]

    @property
    def no_votes(self) -> int:
        """The number of votes against an update."""
        return sum(len(decision.objectors) for decision in self.decisions.values())

    @property
    def yes_votes(self) -> int:
        """The number of votes for an update."""
        return sum(len(decision.votes) for decision in self.decisions.values()) - self.no_votes

    def get_median_scores(self, statuses: Collection[UpdateStatus]) -> list[float]:
        """Return the median score of each update in `statuses`, ignoring unscored votes."""
        score_lists = (
            [vote.quality_ppm for vote in decision.votes.values() if vote.quality_ppm]
            for decision in self.decisions.values()
            if decision.fate in statuses
        )
        return [median(scores) / PPM for scores in score_lists if scores]

    def get_activity(self, member: Address) -> str:
        """Return the update status of `member` if it was a worker, and otherwise its role."""
        if decision := self.decisions.get(member):
            return decision.fate.value if decision.update or decision.votes else "silent"
        if member == self.proposer:
            return "sealer"
        if member in self.assignment.validators:
            return "validator"
        if member in self.assignment.miners:
            return "miner"
        return "suspended" if member in self.members else "absent"


def read_rounds(store: BlockStore, state: LedgerState) -> list[RoundRecord]:
    """Replay `store` from `state`, up to the first invalid block, which the audit reports."""
    rounds = []
    with suppress(ProtocolError, DamagedLedger):
        for final, next_state in replay_blocks(store, state):
            assert next_state.last_assignment
            decisions = {decision.worker: decision for decision in next_state.decisions}
            members, proposer = state.member_set.peers_by_address, final.proposal.sender
            rounds.append(
                RoundRecord(
                    next_state.head, members, next_state.last_assignment, proposer, decisions
                )
            )
            state = next_state
    return rounds


def count_statuses(rounds: Sequence[RoundRecord]) -> Counter[UpdateStatus]:
    """Return the number of updates with each status over all `rounds`."""
    return sum((round_record.status_counts for round_record in rounds), Counter[UpdateStatus]())
