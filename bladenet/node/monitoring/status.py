"""Reports a node's status in its health page and in a rate-limited log."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import structlog

from bladenet.node.monitoring.monitor import Monitor
from bladenet.node.replica.replica import Replica
from bladenet.node.replica.waiting import describe_membership_error, get_wait_reason
from bladenet.primitives.protocol_errors import ProtocolError
from bladenet.primitives.types import Address

log = structlog.get_logger()

STALLED_AFTER_ROUNDS = 1.5
LOG_REPEAT_SECONDS = 30  # Minimum interval between identical log entries.


class StatusReporter:
    """Reports on `replica`. `component_errors` has the last error of each failing component."""

    def __init__(self, replica: Replica, monitor: Monitor, now: float) -> None:
        self._replica, self._monitor = replica, monitor
        self.component_errors: dict[str, str] = {}
        self._failing_since: dict[str, float] = {}
        self._membership_error: str | None = None
        self.progressed_at = now
        self._logged_at: dict[tuple[object, ...], float] = {}

    def format_member(self, member: Address) -> str:
        """Return the name and address of `member`, or only the address if it is unknown."""
        contract_state = self._replica.contract_state
        known = contract_state.admitted.get(
            member
        ) or contract_state.electorate.peers_by_address.get(member)
        return f"{known.name} (0x{member.hex()})" if known else f"0x{member.hex()}"

    def report_protocol_error(self, error: ProtocolError, now: float) -> None:
        """Count `error` under its rule, and log it at a limited rate."""
        rule = type(error).__name__
        self._monitor.protocol_errors.labels(rule).inc()
        peer = (
            error.peer if self._replica.contract_state.is_participant(error.peer or b"") else None
        )
        if self._should_log((rule, peer), now):
            log.warning(
                "refused", rule=rule, member=peer and self.format_member(peer), cause=error.detail
            )

    def set_component_error(self, component: str, cause: str | None, now: float) -> None:
        """Record that `component` fails with `cause`, or has recovered if `cause` is None."""
        if cause is None:
            self._failing_since.pop(component, None)
            if self.component_errors.pop(component, None):
                log.info("recovered", part=component)
            return
        self.component_errors[component] = cause
        self._failing_since.setdefault(component, now)
        if self._should_log((component,), now):
            log.warning("failed, and will try again", part=component, cause=cause)

    def report_alarms(self, turbines: Mapping[str, object], problems: list[str]) -> None:
        """Publish each turbine's state, and the `problems` that keep any from being watched."""
        self._monitor.alarm_health = {
            "ok": not problems,
            "problems": problems,
            "turbines": turbines,
        }

    def update_health(self, now: float) -> None:
        """Recompute the health page, and log a stall or a lost membership."""
        replica, contract_state = self._replica, self._replica.contract_state
        wait = get_wait_reason(replica, now)
        if wait.is_idle:
            self.progressed_at = now
        seconds_since_progress = now - self.progressed_at
        stalled = seconds_since_progress > STALLED_AFTER_ROUNDS * replica.terms.round_seconds
        failing_seconds = now - min(self._failing_since.values(), default=now)
        reachable = "chain" not in self.component_errors
        membership_error = describe_membership_error(replica)
        if membership_error and membership_error != self._membership_error:
            log.error("not a member", cause=membership_error)
        self._membership_error = membership_error
        waiting: dict[str, Any] = {
            "waiting_for": wait.description if reachable else "the RPC server to answer",
            "from": [self.format_member(member) for member in wait.peers] if reachable else [],
            "unlinked": [
                self.format_member(m)
                for m in contract_state.admitted.keys() - {replica.address, *replica.links}
            ],
            "troubles": dict(self.component_errors),
        }
        if membership_error:
            waiting["troubles"]["membership"] = membership_error
        is_failing = bool(membership_error) or failing_seconds > replica.terms.round_seconds
        self._monitor.health = waiting | {
            "ok": reachable and not stalled and not is_failing,
            "address": f"0x{replica.address.hex()}",
            "height": replica.state.ledger.height,
            "model_digest": f"0x{replica.state.model.digest.hex()}",
            "contract_height": contract_state.height,
            "attempt": contract_state.attempt,
            "closed": contract_state.closed,
            "members": len(contract_state.electorate.members)
            - len(contract_state.pending_founders),
            "links": len(replica.links),
            "chain_reachable": reachable,
            "stalled": stalled,
        }
        if stalled and self._should_log(("stalled",), now):
            log.warning("stalled", seconds=round(seconds_since_progress), **waiting)

    def _should_log(self, topic: tuple[object, ...], now: float) -> bool:
        if now < self._logged_at.get(topic, -math.inf) + LOG_REPEAT_SECONDS:
            return False
        self._logged_at[topic] = now
        return True


def configure_json_logging() -> None:
    """Configure structlog to write JSON lines to stderr."""
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.JSONRenderer(),
        ],
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
