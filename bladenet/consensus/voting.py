"""A validator's verdict on an update, and the tally of the ballots."""

import math
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction

from bladenet.consensus.messages import Ballot, Body, Message, Update, Verdict, Vote
from bladenet.consensus.role_assignment import RoleAssignment
from bladenet.incentives.parameters import PPM
from bladenet.primitives.types import Address


@dataclass(frozen=True)
class Score:
    """A model's metrics on one peer's local data.

    `quality` is in [0, 1]. Only baselines use `accuracy`.
    """

    quality: float
    loss: float
    accuracy: float = math.nan

    @property
    def is_finite(self) -> bool:
        """Whether `quality` and `loss` are both finite."""
        return math.isfinite(self.quality) and math.isfinite(self.loss)


def calculate_verdict(before: Score, after: Score, threshold_ppm: int, loss_margin: int) -> Verdict:
    """Return the verdict on a model whose score changed from `before` to `after`.

    Quality may fall by `threshold_ppm`, and loss may rise by `loss_margin` millionths.
    """
    if not after.is_finite:
        return Verdict.NON_FINITE
    if after.quality < before.quality - threshold_ppm / PPM:
        return Verdict.LOWERS_QUALITY
    if after.loss > before.loss + loss_margin / PPM:
        return Verdict.RAISES_LOSS
    return Verdict.YES


class UpdateStatus(Enum):
    """What a block did with an update."""

    AGGREGATED = "aggregated"
    PRUNED = "pruned"  # Accepted, but left out of the aggregate.
    HELD = "held"  # Accepted, in a block with `skip_aggregation`.
    REJECTED = "rejected"


@dataclass(frozen=True)
class UpdateDecision:
    """The tally for one worker's update. `update` is None if the block contains none.

    `portion` is a client's allocation ratio: its fraction of the entries of the round's step.
    """

    worker: Address
    update: Update | None
    votes: Mapping[Address, Vote]
    committee: int
    fate: UpdateStatus
    portion: Fraction = Fraction(0)

    @property
    def objectors(self) -> frozenset[Address]:
        """The validators who voted against the update."""
        return frozenset(
            validator for validator, vote in self.votes.items() if vote.verdict != Verdict.YES
        )

    @property
    def copied(self) -> bool:
        """Whether a majority of the committee flagged the update as a copy."""
        return 2 * sum(vote.copied for vote in self.votes.values()) > self.committee

    @property
    def struck(self) -> bool:
        """Whether a majority of the committee voted against, which counts as a strike."""
        return 2 * len(self.objectors) > self.committee


def is_voting_complete(
    validator_count: int, ballots: Collection[Message[Ballot]], revealed: Container[Address]
) -> bool:
    """Return whether all ballots are in, and every worker with a yes vote is in `revealed`."""
    return len(ballots) == validator_count and all(
        vote.worker in revealed
        for ballot in ballots
        for vote in ballot.payload.votes
        if vote.verdict == Verdict.YES
    )


def tally_votes(
    assignment: RoleAssignment, body: Body, should_keep: Callable[[Address, list[Vote]], bool]
) -> list[UpdateDecision]:
    """Return one decision per worker in `assignment`. A missing vote is neither yes nor no.

    `should_keep` says whether an accepted update is aggregated or pruned.
    """
    updates = {message.sender: message.payload for message in body.updates}
    votes: dict[Address, dict[Address, Vote]] = {worker: {} for worker in assignment.workers}
    for ballot in body.ballots:
        for vote in ballot.payload.votes:
            update = updates.get(vote.worker)
            # A yes vote counts for one digest. A no vote counts even if the tensors are invalid.
            if vote.verdict != Verdict.YES or (update and update.tensors == vote.tensors):
                votes[vote.worker][ballot.sender] = vote
    decisions = []
    for worker, committee in assignment.committees.items():
        worker_votes = list(votes[worker].values())
        if 2 * sum(vote.verdict == Verdict.YES for vote in worker_votes) <= len(committee):
            status = UpdateStatus.REJECTED
        elif body.skip_aggregation:
            status = UpdateStatus.HELD
        else:
            status = (
                UpdateStatus.AGGREGATED
                if should_keep(worker, worker_votes)
                else UpdateStatus.PRUNED
            )
        decisions.append(
            UpdateDecision(worker, updates.get(worker), votes[worker], len(committee), status)
        )
    return decisions
