"""Splits the peers of a model-fair federation into aggregators and clients."""

from collections.abc import Sequence
from typing import Protocol

from bladenet.errors import BadInput
from bladenet.settings import Settings
from bladenet.settings.fair import MIN_AGGREGATORS

MIN_CLIENTS = 2


class DataOwner(Protocol):
    """A task's participant or a genesis member."""

    @property
    def name(self) -> str:
        """The owner's name."""

    @property
    def samples(self) -> int:
        """The number of training samples."""


def select_client_indices(settings: Settings, owners: Sequence[DataOwner]) -> list[int]:
    """Return the indices of the clients among `owners`; none unless the payout rule has any."""
    if not settings.payout_rule.has_clients:
        return []
    _validate_model_fair_settings(settings)
    aggregators = _select_aggregator_indices(settings, [owner.name for owner in owners])
    clients = [index for index in range(len(owners)) if index not in aggregators]
    if not any(owners[index].samples for index in aggregators):
        names = ", ".join(owners[index].name for index in sorted(aggregators))
        raise BadInput(f"no steward has labelled data to judge updates by: {names}")
    for index in clients:
        if not owners[index].samples:
            raise BadInput(
                f"{owners[index].name} has no labelled data, so as a party it could earn no "
                "model; name it in fair.stewards, or leave it out"
            )
    return clients


def _select_aggregator_indices(settings: Settings, names: Sequence[str]) -> set[int]:
    configured, count = settings.fair.stewards, settings.fair.aggregator_count
    if len(names) < count + MIN_CLIENTS:
        raise BadInput(
            f"model-fair needs {MIN_CLIENTS} parties beside its {count} stewards, and there are "
            f"{len(names)} peers in all; --peers counts both"
        )
    if isinstance(configured, int):
        indices = set(range(len(names) - count, len(names)))
    elif unknown := set(configured) - set(names):
        known = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
        raise BadInput(f"fair.stewards: no peer is named '{min(unknown)}'; there are {known}")
    else:
        indices = set(map(names.index, configured))
    if len(indices) < MIN_AGGREGATORS:
        raise BadInput(f"fair.stewards: the contract needs {MIN_AGGREGATORS} or more")
    return indices


def _validate_model_fair_settings(settings: Settings) -> None:
    if settings.roles is not None:
        raise BadInput("under model-fair, parties work and stewards do the rest; drop --roles")
    if settings.defence != "default" and settings.contribution in ("influence", "dynamic"):
        raise BadInput(
            f"the defence '{settings.defence}' measures no {settings.contribution} contribution, "
            "so no party would earn a model; set contribution = standalone or size"
        )
