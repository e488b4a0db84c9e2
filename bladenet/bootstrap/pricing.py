"""Solves each payout rule for a federation's members, and scales the result to wei."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from itertools import cycle, islice

from bladenet.consensus.claims import calculate_admission_shares
from bladenet.consensus.membership import Epoch, Member, RoleCounts, cap_sample_counts
from bladenet.incentives import compute, crowd
from bladenet.incentives.parameters import Admission
from bladenet.roles.attempt_context import WorkerPolicy
from bladenet.settings import Settings, to_wei

MIN_EFFORT = 0.01  # The joining fee is for an update, however little training the rate buys.


@dataclass(frozen=True)
class PricingRequest:
    """The input of a payout rule's pricing function.

    `role_counts` is None if roles are random or the rule has clients. `update_budget` is the most
    that the buyers can pay per update, in game units; it is infinite without `settings.budget`.
    """

    settings: Settings
    members: Sequence[Member]
    role_counts: RoleCounts | None
    client_indices: Collection[int]
    update_budget: float


@dataclass(frozen=True)
class PayoutEstimate:
    """A member's policy, and each side's wei per accepted update; None if scores decide it."""

    admission: Admission
    policy: WorkerPolicy
    response: str
    pay: int | None
    utility: int | None = None
    buyer_utility: int | None = None
    max_pay: int | None = None  # Where `pay` is None.


@dataclass(frozen=True)
class Pricing:
    """A payout rule's contract parameters, and each member's estimate.

    `max_update_cost` bounds the mean cost of an update. `rates` are in game units.
    """

    estimates: list[PayoutEstimate]
    max_update_cost: int
    rates: dict[str, float] = field(default_factory=dict)
    worker_fee: int = 0
    pool: int = 0
    accuracy_rate: int = 0
    freshness_rate: int = 0
    min_work_ms: int = 1
    max_work_ms: int = 0


def price_fli(request: PricingRequest) -> Pricing:
    """Return the FLI pricing of `request`: a fee per update, and a reward pool per epoch."""
    settings, members = request.settings, request.members
    epoch = Epoch.from_role_counts(len(members), request.role_counts)
    fee, reward = to_wei(settings.worker_fee), to_wei(settings.reward)
    data_owner_count = sum(bool(member.samples) for member in members)
    estimates = []
    for member, share in zip(members, _calculate_shares(settings, members), strict=True):
        admission, measure = Admission(member.address), settings.contribution
        if measure in ("influence", "dynamic"):
            max_pay = fee + reward * (1 if measure == "influence" else data_owner_count)
            estimate = PayoutEstimate(
                admission, WorkerPolicy(), f"measured {measure}", None, max_pay=max_pay
            )
        else:
            pay = fee + int(reward * data_owner_count * share)
            estimate = PayoutEstimate(admission, WorkerPolicy(), f"share {float(share):.3f}", pay)
        estimates.append(estimate if member.samples else _build_idle_estimate(member, "no data"))
    return Pricing(estimates, fee + reward, worker_fee=fee, pool=reward * epoch.updates)


def price_crowd(request: PricingRequest) -> Pricing:
    """Return iFedCrowd's equilibrium pricing within `request.update_budget`.

    Roles rotate, so the game is solved for all members with data, with values per worker.
    """
    settings, members = request.settings, request.members
    rule_settings, to_wei_amount = settings.crowd, partial(_convert_game_units, settings)
    columns = (rule_settings.accuracy_cost, rule_settings.freshness_cost, rule_settings.seconds)
    workers = {
        member.address: crowd.CrowdWorker(*costs)
        for member, costs in zip(members, _cycle_per_member(members, columns), strict=True)
        if member.samples
    }
    game = crowd.CrowdGame(
        list(workers.values()),
        rule_settings.accuracy_value * len(workers),
        rule_settings.freshness_value * len(workers),
        rule_settings.communication_cost,
        request.update_budget * len(workers),
        rule_settings.published,
    )
    rates = crowd.solve_equilibrium(game).rates

    def estimate_payout(member: Member) -> PayoutEstimate:
        worker = workers[member.address]
        effort = crowd.calculate_best_response(worker, rates)
        # Freshness is one over the age in rounds, and this round's data have age one.
        age = 1 / max(effort.freshness, 1 / (settings.rounds + 1))
        policy = WorkerPolicy(
            max(effort.accuracy / crowd.MAX_ACCURACY, MIN_EFFORT),
            _to_milliseconds(effort.time),
            round(age) - 1,
        )
        pay = crowd.calculate_payment(game, rates, effort)
        value = (
            rule_settings.accuracy_value * effort.accuracy
            + rule_settings.freshness_value * effort.freshness
        )
        return PayoutEstimate(
            Admission(member.address),
            policy,
            f"accuracy {effort.accuracy:.2f}, freshness {effort.freshness:.2f}, {effort.time:g} s",
            to_wei_amount(pay),
            to_wei_amount(crowd.calculate_worker_utility(game, worker, rates, effort)),
            to_wei_amount(value - pay),
        )

    min_work_ms = _to_milliseconds(min(worker.min_time for worker in game.workers))
    fee, accuracy_rate, freshness_rate = map(
        to_wei_amount, (game.fee, rates.accuracy, rates.freshness)
    )
    return Pricing(
        [
            estimate_payout(member) if member.samples else _build_idle_estimate(member, "no data")
            for member in members
        ],
        max_update_cost=fee + accuracy_rate * 1000 // min_work_ms + freshness_rate,
        rates={"accuracy": rates.accuracy, "freshness": rates.freshness, "fee": game.fee},
        worker_fee=fee,
        accuracy_rate=accuracy_rate,
        freshness_rate=freshness_rate,
        min_work_ms=min_work_ms,
    )


def price_compute(request: PricingRequest) -> Pricing:
    """Return the compute game's equilibrium pricing for `request.members`.

    Each member's part of `request.update_budget` follows its contribution, as far as that is known
    at admission.
    """
    settings, members = request.settings, request.members
    rule_settings, to_wei_amount = settings.compute, partial(_convert_game_units, settings)
    game = compute.ComputeGame(rule_settings.deadline_seconds, rule_settings.time_value)
    columns = (rule_settings.cycles, rule_settings.energy_cost, rule_settings.max_speed)
    nodes = [compute.ComputeNode(*costs) for costs in _cycle_per_member(members, columns)]
    data_owner_count = sum(bool(member.samples) for member in members)

    def estimate_payout(
        member: Member, node: compute.ComputeNode, share: Fraction
    ) -> PayoutEstimate:
        budget = request.update_budget * data_owner_count * share if share else 0.0
        outcome = compute.solve_equilibrium(game, node, budget)
        if not (member.samples and outcome):
            return _build_idle_estimate(member, "not hired" if member.samples else "no data")
        max_payment = compute.calculate_outcome(game, node, outcome.price, node.max_speed).payment
        return PayoutEstimate(
            Admission(
                member.address,
                to_wei_amount(outcome.price),
                to_wei_amount(min(max_payment, budget)),
            ),
            WorkerPolicy(duration_ms=_to_milliseconds(outcome.time)),
            f"price {outcome.price:.3f}, speed {outcome.speed:.2f}, {outcome.time:.2f} s",
            to_wei_amount(outcome.payment),
            to_wei_amount(outcome.node_utility),
            to_wei_amount(outcome.requester_utility),
        )

    estimates = list(
        map(estimate_payout, members, nodes, _calculate_shares(settings, members), strict=True)
    )
    max_update_cost = max(estimate.admission.turn_budget for estimate in estimates)
    return Pricing(estimates, max_update_cost, max_work_ms=_to_milliseconds(game.deadline))


def price_model_fair(request: PricingRequest) -> Pricing:
    """Return a pricing in which updates earn no wei: the clients of `request` earn models."""
    estimates = [
        PayoutEstimate(
            Admission(member.address),
            WorkerPolicy(),
            "paid in model" if index in request.client_indices else "steward",
            pay=0,
        )
        for index, member in enumerate(request.members)
    ]
    return Pricing(estimates, max_update_cost=0)


def _convert_game_units(settings: Settings, amount: float) -> int:
    return math.floor(Fraction(amount) * to_wei(settings.game_unit))


def _to_milliseconds(seconds: float) -> int:
    return max(round(1000 * seconds), 1)


def _build_idle_estimate(member: Member, reason: str) -> PayoutEstimate:
    return PayoutEstimate(Admission(member.address), WorkerPolicy(effort=0), reason, 0, 0, 0)


def _calculate_shares(settings: Settings, members: Sequence[Member]) -> list[Fraction]:
    samples = cap_sample_counts([member.samples for member in members])
    return calculate_admission_shares(settings.contribution, members, samples)


def _cycle_per_member(
    members: Sequence[Member], columns: Sequence[Sequence[float]]
) -> list[tuple[float, ...]]:
    return list(islice(zip(*map(cycle, columns), strict=False), len(members)))
