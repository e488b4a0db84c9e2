"""Sweep cells and stored results of `reproduce model-fairness` and `reproduce revenue-fairness`."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sized
from decimal import Decimal
from statistics import fmean
from typing import Any

import msgspec
from msgspec import Struct

from bladenet.bootstrap.aggregators import select_client_indices
from bladenet.bootstrap.standalone import train_standalone_models
from bladenet.experiments.sweeps.cell import CachedTask, open_caching_pool, open_cell_run, run_cell
from bladenet.incentives.contract_model import ContractModel
from bladenet.incentives.parameters import Claim
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address
from bladenet.runner.observer import Observer, RoundReport
from bladenet.settings import Settings, to_wei

FULL_EPOCHS = 3  # Per turn. The paper has 3 or 5.
DATASET_DIFFERENCE = (
    "The paper's 5,048 images are not available, and its detector was YOLOv5s. Where the "
    "images have no scenes, these are model-labelled clusters of their backgrounds."
)
BUDGET_FRACTION = 0.8  # Fraction of the members' total claims.
# By name: the contribution measure, and the variant of FLI.
RULES = {
    "published": ("blend", "published"),
    "capped": ("blend", "capped"),
    "influence": ("influence", "capped"),
}


def calculate_full_scale_steps(partitions: Iterable[Sized], batch_size: int) -> int:
    """Return the steps that make `FULL_EPOCHS` epochs over the mean size of `partitions`."""
    return math.ceil(FULL_EPOCHS * fmean(map(len, partitions)) / batch_size)


class ClientResult(Struct):
    """One client's result: `received` is its mean allocation ratio, `score` its test mAP."""

    name: str
    images: int
    share: float
    received: float
    score: float


class ModelFairnessRun(Struct):
    """The stored result of one run.

    `joint` is the mAP of the aggregators' model. `alone` holds the standalone mAP in the order of
    `parties`, where it was measured.
    """

    source: str
    joint: float
    parties: list[ClientResult]
    alone: list[float]


def run_model_fairness_cell(cached_task: CachedTask, cell: Settings) -> dict[str, Any]:
    """Run `cell` and return a `ModelFairnessRun` as built-in types.

    The standalone scores reuse the training jobs of the standalone measure.
    """
    summary, task, clients = run_cell(cached_task, cell), cached_task[0], []
    client_indices = select_client_indices(cell, task.participants)
    for client_index, result in zip(client_indices, summary["parties"], strict=True):
        member_summary = summary["members"][client_index]
        images = task.participants[client_index].samples
        metrics = member_summary["share"], member_summary["received"], _get_map50(result["test"])
        clients.append(ClientResult(result["name"], images, *metrics))
    standalone_scores = (
        _evaluate_standalone(cached_task, cell, client_indices)
        if cell.contribution == "standalone"
        else []
    )
    federation = ModelFairnessRun(
        summary["source"], _get_map50(summary["test"]), clients, standalone_scores
    )
    stored: dict[str, Any] = msgspec.to_builtins(federation)
    return stored


def _evaluate_standalone(
    cached_task: CachedTask, cell: Settings, client_indices: list[int]
) -> list[float]:
    """Return each client's mAP after training alone for as many steps as in the federation."""
    task = cached_task[0]
    initial_model = Tensors(task.initial_weights(cell.seed))
    with open_caching_pool(*cached_task) as pool:
        [models] = deque(
            train_standalone_models(
                cell.seed, client_indices, cell.rounds, initial_model, pool.map_method
            ),
            1,
        )
        return [_get_map50(task.finish(model, pool.map_method).test) for model in models]


def _get_map50(test: dict[str, Any]) -> float:
    return float(test["map50"] or 0)


class PayeeResult(Struct):
    """One member's totals. Amounts are wei, `shares_ppm` is a sum, and queues are per round."""

    name: str
    images: int
    variety: int
    updates: int
    aggregated: int
    revenue: int
    claimed: int = 0
    shares_ppm: int = 0
    debts: list[int] = []
    waits: list[int] = []


class RuleResult(Struct):
    """The members' payouts under one rule."""

    parties: list[PayeeResult]
    epoch_rounds: int
    rounds_as_planned: int  # Rounds in which the backend's credits equal those of `ContractModel`.


class RevenueFairnessRun(Struct):
    """The stored result of one run, with `payouts` by rule name."""

    source: str
    map50: float | None
    payouts: dict[str, RuleResult]


class _PaymentRecorder(Observer):
    def __init__(self) -> None:
        self.rounds: list[tuple[tuple[Claim, ...], Mapping[Address, int]]] = []

    def settled(self, report: RoundReport, credited: Mapping[Address, int]) -> None:
        self.rounds.append((report.block.header.claims, credited))


def run_revenue_fairness_cell(cached_task: CachedTask, cell: Settings) -> dict[str, Any]:
    """Run `cell` under each of `RULES`, and return a `RevenueFairnessRun` as built-in types.

    Pay does not affect training, so the later runs reuse the cached jobs.
    """
    payouts, budgets = {}, {}
    for name, (measure, variant) in RULES.items():
        rule = cell.model_copy(update={"contribution": measure})
        if measure not in budgets:
            # The members' claims are known only after a run.
            _, unconstrained = _run_and_replay_payouts(
                cached_task, rule.model_copy(update={"chain": "none"})
            )
            claimed = sum(payee.claimed for payee in unconstrained.parties)
            budgets[measure] = Decimal(round(BUDGET_FRACTION * claimed)).scaleb(-18)
        constrained = rule.model_copy(update={"fli": variant, "budget": budgets[measure]})
        summary, payouts[name] = _run_and_replay_payouts(cached_task, constrained)
    federation = RevenueFairnessRun(summary["source"], summary["test"]["map50"], payouts)
    stored: dict[str, Any] = msgspec.to_builtins(federation)
    return stored


def _run_and_replay_payouts(
    cached_task: CachedTask, cell: Settings
) -> tuple[dict[str, Any], RuleResult]:
    """Run `cell`, and derive the FLI queues by replaying the claims of its blocks."""
    payments = _PaymentRecorder()
    with open_cell_run(cached_task, cell, payments) as (summary, run_directory):
        deployment = run_directory.store.read_genesis()
    assert deployment
    genesis, payees = deployment[0], {}
    contract_model = ContractModel(genesis.terms, [member.offer for member in genesis.members])
    for member_summary in summary["members"]:
        member = genesis.by_address[bytes.fromhex(member_summary["address"][2:])]
        contract_model.join(member.address, member.stake)
        revenue = int(member_summary["update_pay_wei"]) + int(member_summary["fees_wei"])
        update_counts = member_summary["updates"], member_summary["aggregated"]
        payees[member.address] = PayeeResult(
            member.name, member.samples, member.classes, *update_counts, revenue
        )
    contract_model.fund(
        b"", to_wei(cell.budget) if cell.budget else genesis.terms.round_cap * cell.rounds
    )
    matching_rounds = 0
    for claims, credited in payments.rounds:
        costs = contract_model.prices.calculate_costs(claims)
        matching_rounds += contract_model.settle(claims) == credited
        for claim, cost in zip(claims, costs, strict=True):
            payee, queues = payees[claim.payee], contract_model.get_account(claim.payee).queues
            payee.claimed += cost
            payee.shares_ppm += claim.share_ppm
            payee.debts.append(queues.debt)
            payee.waits.append(queues.wait)
    return summary, RuleResult(list(payees.values()), genesis.epoch.rounds, matching_rounds)
