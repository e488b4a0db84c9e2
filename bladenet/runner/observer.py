"""The `Observer` interface, and the reports that a run passes to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bladenet.consensus.messages import Block
from bladenet.consensus.role_assignment import RoleAssignment
from bladenet.consensus.voting import UpdateDecision
from bladenet.primitives.protocol_errors import ProtocolError
from bladenet.primitives.types import Address


@dataclass(frozen=True)
class RunOverview:
    """A run at its start: data `source`, peer `names`, and total and finished rounds."""

    source: str
    names: Mapping[Address, str]
    rounds: int
    rounds_done: int


@dataclass(frozen=True)
class RoundReport:
    """The result of one round.

    `quality` is the median over peers, each scoring the new model on its own training data.
    """

    deal: RoleAssignment
    block: Block
    rulings: Sequence[UpdateDecision]
    quality: float | None
    refusals: Sequence[ProtocolError]


class Observer:
    """Receives a run's events. Every method does nothing until a subclass overrides it."""

    def started(self, overview: RunOverview) -> None:
        """Called once with the run's `overview`, before the remaining rounds."""

    def noticed(self, news: str) -> None:
        """Called with a status message, `news`, such as the reason for a delay."""

    def dealt(self, deal: RoleAssignment) -> None:
        """Called at the start of each round with its role assignment, `deal`."""

    def settled(self, report: RoundReport, credited: Mapping[Address, int]) -> None:
        """Called on another thread with a round's `report` and the wei `credited` by address."""
