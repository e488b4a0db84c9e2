"""A node's health as JSON, and its metrics for Prometheus."""

import json
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.exposition import choose_encoder

from bladenet.node.monitoring.web_server import HttpResponse, PageHandler

GAUGES = {
    "height": "Final blocks that this node has stored",
    "contract_height": "Final blocks on the contract",
    "attempt": "The contract's attempt at the next block",
    "members": "Members who have staked",
    "links": "Members that this node is linked with",
    "chain_reachable": "1 if the last read of the chain worked",
    "stalled": "1 if a block is overdue",
}


class Monitor:
    """The health and metrics pages of a node.

    The service replaces `health` as a whole, so the server's threads never see a partial one.
    """

    def __init__(self) -> None:
        self.health: Mapping[str, Any] = {"ok": False, "waiting_for": "the node to start"}
        self.alarm_health: Mapping[str, Any] = {"ok": False, "problems": ["no alarms are scored"]}
        self.pages: dict[str, PageHandler] = {
            "/health": lambda *_: _render_health({**self.health, "alarms": self.alarm_health}),
            "/health/alarms": lambda *_: _render_health(self.alarm_health),
            "/metrics": self._render_metrics,
        }
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        for name, description in GAUGES.items():
            gauge = Gauge(f"bladenet_{name}", description, registry=registry)
            gauge.set_function(self._create_health_getter(name))
        self.protocol_errors = self._create_counter(
            "refusals", "Messages and links refused", "rule"
        )
        self.traffic = self._create_counter("link_bytes", "Bytes of frames", "direction")
        self.calls = self._create_counter("transactions", "Transactions sent", "call")

    def _create_health_getter(self, name: str) -> Callable[[], float]:
        return lambda: float(self.health.get(name, 0))

    def _create_counter(self, name: str, description: str, label: str) -> Counter:
        return Counter(f"bladenet_{name}", description, [label], registry=self.registry)

    def _render_metrics(self, *_: object) -> HttpResponse:
        encode, kind = choose_encoder("")  # The format that every scraper reads.
        return HTTPStatus.OK, kind, encode(self.registry)


def _render_health(health: Mapping[str, Any]) -> HttpResponse:
    status = HTTPStatus.OK if health["ok"] else HTTPStatus.SERVICE_UNAVAILABLE
    return status, "application/json", json.dumps(health).encode()
