"""Shows a run's progress: one line per round and, on a terminal, a table of the peers."""

from collections import Counter
from collections.abc import Mapping
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from bladenet.cli.display import build_table, format_ether, sanitize_text
from bladenet.consensus.messages import Verdict
from bladenet.consensus.role_assignment import RoleAssignment
from bladenet.consensus.voting import UpdateDecision, UpdateStatus
from bladenet.primitives.types import Address
from bladenet.runner.observer import Observer, RoundReport, RunOverview

LINES_AROUND_TABLE = 8


class LiveView(Observer):
    """An observer that prints the progress of a run to `console`."""

    _overview: RunOverview

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._role_assignment: RoleAssignment | None = None
        self._last_update: dict[Address, str] = {}
        self._credited: Counter[Address] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def started(self, overview: RunOverview) -> None:
        """Print the peer count, round count and data source of `overview`."""
        self._overview = overview
        resumed = f", resuming after round {overview.rounds_done}" if overview.rounds_done else ""
        self._print_line(f"{len(overview.names)} peers, {overview.rounds} rounds{resumed}")
        self._print_line(f"Data: {overview.source}")
        if self._console.is_terminal:
            self._live.start()

    def noticed(self, news: str) -> None:
        """Print the status message `news`."""
        self._print_line(f"  {news}")

    def dealt(self, deal: RoleAssignment) -> None:
        """Redraw the peer table with the new roles."""
        self._role_assignment = deal
        self._redraw_table()

    def settled(self, report: RoundReport, credited: Mapping[Address, int]) -> None:
        """Print the result of the round in `report`, and add `credited` to each peer's total."""
        names, assignment, rounds = self._overview.names, report.deal, self._overview.rounds
        status_counts = Counter(decision.fate for decision in report.rulings)
        accepted_count = len(report.rulings) - status_counts[UpdateStatus.REJECTED]
        role_groups = (assignment.workers, assignment.validators, assignment.miners)
        score = "  -  " if report.quality is None else f"{report.quality:.3f}"
        self._print_line(
            f"round {assignment.height:>{len(str(rounds))}}/{rounds}  "
            f"roles {'/'.join(str(len(group)) for group in role_groups)}  "
            f"accepted {accepted_count}/{len(report.rulings)}  score {score}  "
            f"paid {format_ether(sum(credited.values()), 4)} ETH  "
            f"sealed by {names[report.block.body.proposer]}"
        )
        for decision in report.rulings:
            self._last_update[decision.worker] = outcome = _describe_decision(decision)
            if decision.fate is not UpdateStatus.AGGREGATED:
                self._print_line(f"  {names[decision.worker]}: {outcome}")
        rejection_counts = Counter((error.peer, str(error)) for error in report.refusals)
        for (peer, reason), peer_count in rejection_counts.items():
            self._print_line(
                f"  {peer_count} refused {names.get(peer or b'', 'a message')}: {reason}"
            )
        self._credited.update(credited)
        self._redraw_table()

    def _print_line(self, line: str) -> None:
        self._console.print(sanitize_text(line), soft_wrap=True)

    def _redraw_table(self) -> None:
        if not (self._console.is_terminal and (assignment := self._role_assignment)):
            return
        names = self._overview.names
        roles = dict.fromkeys(assignment.workers, "worker") | dict.fromkeys(
            assignment.miners, "miner"
        )
        roles |= dict.fromkeys(assignment.validators, "validator")
        shown = list(names)[: max(self._console.height - LINES_AROUND_TABLE, 1)]
        rows = [
            (
                names[peer],
                roles.get(peer, "suspended"),
                self._last_update.get(peer, ""),
                format_ether(self._credited[peer]),
            )
            for peer in shown
        ]
        more = f" ({len(shown)} of {len(names)} peers shown)" if len(shown) < len(names) else ""
        title = Text(
            f"\nTraining round {assignment.height} of {self._overview.rounds}{more}", "bold"
        )
        peers = build_table(("Peer", "Role", "Last update", "Credited ETH"), rows, text_columns=3)
        self._live.update(Group(title, peers), refresh=True)


def _describe_decision(decision: UpdateDecision) -> str:
    if not (decision.update or decision.votes):
        return "sent no update"
    verdicts = Counter(vote.verdict for vote in decision.votes.values())
    yes = verdicts.pop(Verdict.YES, 0)
    reasons = "".join(f", {verdict.name.lower().replace('_', ' ')}" for verdict in sorted(verdicts))
    return f"{decision.fate.value} ({yes}/{decision.committee} yes{reasons})"
