"""Simulated links between nodes, with loss, delay, duplication and partitions."""

from collections import Counter
from collections.abc import Callable
from itertools import combinations
from typing import Protocol

from bladenet.experiments.faults.environment import SimulationEnvironment
from bladenet.node.replica.actions import SendProbe
from bladenet.primitives.types import Address


class SimulatedHost(Protocol):
    """A node as the network sees it. `twin` is None, or its index among two with the same key."""

    owner_index: int
    address: Address
    listens: bool
    twin: int | None

    def accepts_peer(self, peer: Address) -> bool:
        """Return whether this host accepts a link with `peer` now."""

    def handle_connect(self, peer: Address) -> None:
        """Handle a new link with `peer`."""

    def handle_disconnect(self, peer: Address) -> None:
        """Handle the loss of the link with `peer`."""

    def handle_frame(self, peer: Address, frame: bytes) -> None:
        """Handle `frame` from `peer`."""

    def answer_probe(self, member: Address, challenge: bytes) -> bytes:
        """Return the reply to `challenge` from a process that has the key of `member`."""


class SimulatedNetwork:
    """Links `hosts` and delivers their frames under the current network conditions."""

    def __init__(self, environment: SimulationEnvironment) -> None:
        self._environment = environment
        self.hosts: list[SimulatedHost] = []
        self._links: dict[tuple[SimulatedHost, Address], SimulatedHost] = {}
        self._partitioned_pairs: set[tuple[SimulatedHost, SimulatedHost]] = set()
        self._sent_count = 0
        self._last_delivered: Counter[tuple[SimulatedHost, SimulatedHost]] = Counter()

    def schedule_link_update(self) -> None:
        """Schedule an update of all links.

        Call it when a node starts, stops or learns of members, or a partition changes.
        """
        self._environment.call_later(0, self._update_links)

    def disconnect_host(self, host: SimulatedHost) -> None:
        """Close all links of `host`."""
        for (near, peer), far in list(self._links.items()):
            if host in (near, far):
                del self._links[near, peer]
                near.handle_disconnect(peer)

    def send(self, source: SimulatedHost, peer: Address, frame: bytes) -> None:
        """Schedule the delivery of `frame` from `source` to `peer`, unless it is lost."""
        environment, conditions = self._environment, self._environment.conditions
        if (target := self._links.get((source, peer))) is None:
            return
        if self._partitioned_pairs and (source, target) in self._partitioned_pairs:
            environment.event_counts["network: frame lost in a partition"] += 1
        elif conditions.loss and environment.rng.random() < conditions.loss:
            environment.event_counts["network: frame lost"] += 1
        else:
            self._sent_count += 1
            sent = (self._deliver_frame, source, target, frame, self._sent_count)
            environment.call_later(environment.sample_delay(conditions.delay), *sent)
            if conditions.duplication and environment.rng.random() < conditions.duplication:
                environment.event_counts["network: frame duplicated"] += 1
                environment.call_later(environment.sample_delay(10 * conditions.delay), *sent)

    def send_probe(
        self, source: SimulatedHost, probe: SendProbe, on_reply: Callable[[bytes], None]
    ) -> None:
        """Pass `probe` to each listening host of its member, and their replies to `on_reply`."""
        environment, delay = self._environment, self._environment.conditions.delay

        def deliver_probe(target: SimulatedHost) -> None:
            reply = target.answer_probe(source.address, probe.challenge)
            environment.call_later(environment.sample_delay(delay), on_reply, reply)

        for target in self.hosts:
            is_reachable = target.listens and (source, target) not in self._partitioned_pairs
            is_addressed = target.address == probe.member
            if (
                is_reachable
                and is_addressed
                and environment.rng.random() >= environment.conditions.loss
            ):
                environment.call_later(environment.sample_delay(delay), deliver_probe, target)

    def _deliver_frame(
        self, source: SimulatedHost, target: SimulatedHost, frame: bytes, number: int
    ) -> None:
        """What a node sent just before it crashed still arrives."""
        if target.accepts_peer(source.address):
            if number < self._last_delivered[source, target]:
                self._environment.event_counts["network: frame overtaken"] += 1
            else:
                self._last_delivered[source, target] = number
            target.handle_frame(source.address, frame)

    def _update_links(self) -> None:
        self._partitioned_pairs.clear()
        for first, second in combinations(self.hosts, 2):
            cuts = [
                partition
                for partition in self._environment.partitions
                if partition.from_peers
                and (first.owner_index in partition.side) != (second.owner_index in partition.side)
            ]
            ends = ((first, second), (second, first))
            self._partitioned_pairs.update(ends if cuts else ())
            # A process with the same key may have replaced one end.
            open_ends = [(a, b) for a, b in ends if self._links.get((a, b.address)) is b]
            should_link = self._can_link(first, second) and not any(
                partition.closes_links for partition in cuts
            )
            if should_link and len(open_ends) < len(ends):
                self._links |= {(near, far.address): far for near, far in ends}
                for near, far in ends:
                    near.handle_connect(far.address)
            elif open_ends and not should_link:
                self._environment.event_counts["network: link closed by a partition"] += bool(cuts)
                for near, far in open_ends:
                    del self._links[near, far.address]
                    near.handle_disconnect(far.address)

    def _can_link(self, first: SimulatedHost, second: SimulatedHost) -> bool:
        """Return whether two hosts can link. Each twin links to its own half of the others."""
        if not (first.accepts_peer(second.address) and second.accepts_peer(first.address)):
            return False
        if not (first.listens or second.listens):
            self._environment.event_counts["network: two members can only dial out"] = 1
            return False
        return first.twin in (None, second.owner_index % 2) and second.twin in (
            None,
            first.owner_index % 2,
        )
