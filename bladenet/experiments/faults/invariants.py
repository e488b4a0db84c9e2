"""Checks safety and liveness after a simulation, with the audit that owners use."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from bladenet.audit.consistency import find_inconsistencies
from bladenet.audit.contract import ContractAudit
from bladenet.audit.event_replay import EventReplay
from bladenet.audit.findings import Finding
from bladenet.audit.ledger import LedgerAudit, audit_ledger
from bladenet.chain.contract_state import ContractState
from bladenet.chain.events import Advanced, Announced, Slashed, decode_announcement
from bladenet.consensus.messages import Ballot, Commitment, CommitmentList, Update
from bladenet.consensus.voting import UpdateStatus
from bladenet.experiments.faults.environment import SimulationEnvironment
from bladenet.experiments.faults.node import SimulatedNode
from bladenet.experiments.faults.schedule import TWINS
from bladenet.node.replica.frames import BlockResponse, GossipMessage, decode_frame
from bladenet.primitives.types import Address
from bladenet.storage.replay import LedgerReader, replay_blocks


class InvariantChecker:
    """Audits `nodes` and the contract, and adds the outcomes to `environment.event_counts`."""

    def __init__(self, environment: SimulationEnvironment, nodes: Sequence[SimulatedNode]) -> None:
        self._environment, self._nodes = environment, nodes
        self._honest = {node.address: node for node in nodes if node.honest}

    def collect_findings(self, settled_height: int | None) -> list[Finding]:
        """Return all violations.

        Blocks from the second after `settled_height` were made entirely in a healed network, and
        are also checked for censorship.
        """
        money, genesis_ledger = self._audit_money(), self._environment.genesis_state.ledger
        owners = {node.storage.take_snapshot(): node.address for node in self._nodes if node.honest}
        audits = [
            audit_ledger(snapshot, genesis_ledger, endorsed=False, owner=owners[snapshot])
            for snapshot in owners
        ]
        findings = [*money.findings, *self._find_honest_slashings(), *self._find_equivocations()]
        findings += self._find_wrong_key_refusals()
        for audit in audits:
            findings += audit.findings
            findings += find_inconsistencies(audit, money, ledger_lags=True, chain_lags=False)
            findings += self._find_wrong_membership(audit)
        longest = max(audits, key=lambda audit: len(audit.blocks))
        if settled_height is not None:
            snapshot = list(owners)[audits.index(longest)]
            findings += self._find_censorship(
                snapshot, len(longest.blocks), after=settled_height + 1
            )
        self._count_outcomes(longest, money)
        return list(dict.fromkeys(findings))

    def _audit_money(self) -> ContractAudit:
        environment, steps = self._environment, self._environment.contract.steps
        first = len(environment.setup.genesis.members)
        replay = EventReplay(environment.setup.domain, steps[: first + 1])
        for step in steps[first + 1 :]:
            replay.apply_step(step)
        return ContractAudit.from_replay(
            replay, replay.findings, [], replay.contract_model.totals.balance
        )

    def _find_honest_slashings(self) -> Iterator[Finding]:
        for step in self._environment.contract.steps:
            if isinstance(step.event, Slashed) and step.event.member in self._honest:
                yield Finding(None, step.event.member, "HonestSlashed", "it lost its stake")

    def _find_wrong_key_refusals(self) -> Iterator[Finding]:
        """An original may yield only to a copy that announced first, or took over after a crash."""
        first_signer_ids: dict[Address, bytes] = {}
        for step in self._environment.contract.steps:
            if isinstance(step.event, Announced):
                signer_id, _ = decode_announcement(step.event.contact)
                first_signer_ids.setdefault(step.event.member, signer_id)
        duplicated = {node.address for node in self._nodes if node.is_duplicate}
        for node in self._nodes:
            is_first = first_signer_ids.get(node.address) == node.storage.signer_id
            is_excused = node.address in duplicated and (node.has_crashed or not is_first)
            if node.honest and node.has_refused_key and not is_excused:
                yield Finding(None, node.address, "WrongKeyRefusal", "the original node stopped")

    def _find_equivocations(self) -> Iterator[Finding]:
        """Check every frame that a node sent, even one that reached no peer who could slash."""
        payloads_by_slot = defaultdict(set)
        for node in self._nodes:
            frames = map(decode_frame, sorted(node.sent_frames))
            for message in (frame.message for frame in frames if isinstance(frame, GossipMessage)):
                is_once_per_attempt = isinstance(
                    message.payload, Commitment | CommitmentList | Update | Ballot
                )
                if is_once_per_attempt and message.sender == node.address:
                    slot = (
                        node.owner_index,
                        message.sender,
                        message.height,
                        message.attempt,
                        message.payload.KIND,
                    )
                    payloads_by_slot[slot].add(message.payload)
        for (owner_index, member, height, attempt, kind), payloads in payloads_by_slot.items():
            if len(payloads) > 1 and member in self._honest:
                detail = f"two of kind {kind.name.lower()} in attempt {attempt}"
                yield Finding(height, member, "HonestContradiction", detail)
            elif (
                len(payloads) > 1 and self._environment.schedule.owners[owner_index].fault == TWINS
            ):
                self._environment.event_counts["hostile: twins contradict each other"] += 1

    def _find_wrong_membership(self, audit: LedgerAudit) -> Iterator[Finding]:
        contract_state = ContractState.from_genesis(self._environment.setup.genesis)
        contract_state.apply_events(step.event for step in self._environment.contract.steps)
        for height, change in audit.membership_changes.items():
            if (
                height in contract_state.final_blocks
                and change != contract_state.final_blocks[height].membership_change
            ):
                yield Finding(height, None, "WrongMembers", "they differ from the contract's")

    def _find_censorship(
        self, store: LedgerReader, block_count: int, after: int
    ) -> Iterator[Finding]:
        """Report missing ballots of honest validators, as a proxy for all honest work."""
        ledger = self._environment.genesis_state.ledger
        for final, next_ledger in islice(replay_blocks(store, ledger), block_count):
            header, voters = final.block.header, {b.sender for b in final.block.body.ballots}
            if header.height > after:
                self._environment.event_counts["outcome: block judged for censorship"] += 1
                for validator in ledger.get_assignment(header.attempt).validators:
                    if validator in self._honest and validator not in voters:
                        yield Finding(header.height, validator, "ShutOut", "its ballot is missing")
            ledger = next_ledger

    def _count_outcomes(self, audit: LedgerAudit, money: ContractAudit) -> None:
        counts, blocks = self._environment.event_counts, [final.block for final in audit.blocks]
        event_types = [type(step.event) for step in self._environment.contract.steps]
        counts["outcome: final block"] += len(blocks)
        sent_frames = {raw for node in self._honest.values() for raw in node.sent_frames}
        counts["outcome: missed block handed over"] += sum(
            isinstance(decode_frame(raw), BlockResponse) for raw in sent_frames
        )
        counts["outcome: retry"] += event_types.count(Advanced)
        counts["outcome: slash"] += event_types.count(Slashed)
        counts["outcome: closed"] += money.closed
        counts["outcome: block on hold"] += sum(block.body.skip_aggregation for block in blocks)
        counts["outcome: update aggregated"] += sum(
            r.fate is UpdateStatus.AGGREGATED for r in audit.decisions
        )
        counts["outcome: member joined"] += sum(
            len(t.joined) for t in audit.membership_changes.values()
        )
        counts["outcome: member left"] += sum(
            len(t.left) for t in audit.membership_changes.values()
        )
        counts["outcome: payout"] += sum(line.movement == "credited" for line in money.lines)
        counts["outcome: debt queued"] += sum(bool(r.totals.unpaid_debt) for r in money.rounds)
