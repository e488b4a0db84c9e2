"""Zhong & Liu's FLI experiment on a real federation that learns to detect objects."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, product
from statistics import correlation, fmean
from typing import Any

import msgspec
import numpy as np
from matplotlib.figure import Figure

from bladenet.data.images.dataset import load_partitioned_images
from bladenet.experiments.output import create_panels, label_panel
from bladenet.experiments.papers.cases import reject_overrides, run_cases
from bladenet.experiments.papers.registry import ChainChoice, ExperimentOptions
from bladenet.experiments.papers.results import ClaimCheck, ExperimentResult, ResultTable, TableCell
from bladenet.experiments.papers.zhong_liu.detection_runs import (
    BUDGET_FRACTION,
    DATASET_DIFFERENCE,
    RULES,
    RevenueFairnessRun,
    RuleResult,
    calculate_full_scale_steps,
    run_revenue_fairness_cell,
)
from bladenet.experiments.papers.zhong_liu.fli_fairness import PUBLISHED_PEARSON, SKEWS
from bladenet.incentives.contribution import (
    ExactNumber,
    calculate_blended_shares,
    calculate_proportional_shares,
)
from bladenet.settings import Settings, parse_settings

PEER_COUNT = 5
SMALL_SETTINGS = {"rounds": 20, "steps": 12, "batch_size": 4, "validation_rows": 16}
# The experiment sets these itself.
FIXED_SETTING_KEYS = ("task", "incentive", "contribution", "fli", "budget", "deposits", "round_cap")
PUBLISHED_DECIMALS = 3
WEI_PER_ETHER = 10**18

_MARKERS = dict(zip(RULES, "xo^", strict=True))

_Runs = Mapping[str, Mapping[int, RevenueFairnessRun]]  # By skew, then by seed.


def run_experiment(options: ExperimentOptions) -> ExperimentResult:
    """Correlate FLI revenue with cost plus contribution, for each skew and payout rule."""
    summaries = run_cases(
        options,
        _build_raw_settings(options),
        {"images.partition": SKEWS},
        run_revenue_fairness_cell,
    )
    runs: dict[str, dict[int, RevenueFairnessRun]] = {skew: {} for skew in SKEWS}
    for cell, stored in summaries.items():
        runs[str(cell.images.partition)][cell.seed] = msgspec.convert(stored, RevenueFairnessRun)
    return ExperimentResult(
        setup=_describe_setup(
            next(iter(summaries)), runs[SKEWS[0]][options.seed].source, options.seed_count
        ),
        tables={
            "pearson": _build_pearson_table(runs),
            "parties": _build_payee_table(runs, options.seed),
        },
        plots={"revenue-fairness": _plot_results(runs, options.seed)},
        checks=[
            *(_check_published_pearson(runs, *case) for case in product(RULES, SKEWS)),
            _check_queues_grow(runs),
            _check_settlement_matches(runs, options.chain),
        ],
        differences=[
            DATASET_DIFFERENCE,
            "The paper gives no budget or omega. Omega is the one that every run posts.",
            "Here the parties also validate and seal, for even fees; an update that is not kept "
            "forfeits that turn's share; and no size counts for more than twice the median. All "
            "three draw revenue away from the paper's cost.",
            "The influence rule pays for measured gains and not for size, so it does not aim at "
            "the paper's cost. The column `claims` shows how well FLI shares a short budget.",
        ],
    )


def _build_raw_settings(options: ExperimentOptions) -> dict[str, Any]:
    reject_overrides(options, FIXED_SETTING_KEYS)
    raw_settings = {
        "task": "detect",
        "peers": PEER_COUNT,
        "chain": options.chain.value,
        **options.settings,
    }
    if not options.full:
        return SMALL_SETTINGS | raw_settings
    settings = parse_settings(raw_settings)
    return {
        "steps": calculate_full_scale_steps(
            load_partitioned_images(settings).training, settings.batch_size
        )
    } | raw_settings


def _describe_setup(cell: Settings, source: str, seeds: int) -> list[str]:
    return [
        f"Data: {source}.",
        f"{cell.peers} peers, {cell.rounds} rounds of {cell.steps} steps of {cell.batch_size} "
        f"images, {seeds} seed(s). Quantity skew: Dirichlet sizes. Mixed skew: scenes as well.",
        f"The budget is {BUDGET_FRACTION:g} of all claims. A claim is fees plus a share of a pool.",
        "Cost is the paper's blend of size and variety. Contribution is that blend too under the "
        "rules `published` and `capped`, which are FLI's variants. Under `influence`, bladenet's "
        "default, it is what the validators measured.",
    ]


def _normalize_shares(values: Sequence[ExactNumber]) -> list[float]:
    return [float(share) for share in calculate_proportional_shares(values)]


def _calculate_revenue_shares(payout: RuleResult) -> list[float]:
    return _normalize_shares([payee.revenue for payee in payout.parties])


def _calculate_cost_shares(payout: RuleResult) -> list[float]:
    payees = payout.parties
    return _normalize_shares(
        calculate_blended_shares(
            [payee.images for payee in payees], [payee.variety for payee in payees]
        )
    )


def _calculate_contribution_shares(payout: RuleResult, rule: str) -> list[float]:
    measured = RULES[rule][0] == "influence"
    return (
        _normalize_shares([payee.shares_ppm for payee in payout.parties])
        if measured
        else _calculate_cost_shares(payout)
    )


def _calculate_fair_shares(payout: RuleResult, rule: str) -> list[float]:
    return [
        fmean(pair)
        for pair in zip(
            _calculate_cost_shares(payout),
            _calculate_contribution_shares(payout, rule),
            strict=True,
        )
    ]


def _correlate_revenue(payout: RuleResult, others: Sequence[float]) -> float:
    """Return Pearson's correlation of revenue with `others`; 0 if either is constant."""
    revenues = _calculate_revenue_shares(payout)
    return correlation(revenues, others) if min(len({*revenues}), len({*others})) > 1 else 0.0


def _calculate_pearsons(runs: _Runs, rule: str, skew: str) -> list[float]:
    payouts = [federation.payouts[rule] for federation in runs[skew].values()]
    return [_correlate_revenue(payout, _calculate_fair_shares(payout, rule)) for payout in payouts]


def _iter_payouts(runs: _Runs) -> Iterator[RuleResult]:
    return (
        payout
        for by_seed in runs.values()
        for federation in by_seed.values()
        for payout in federation.payouts.values()
    )


def _build_pearson_table(runs: _Runs) -> ResultTable:
    rows: list[Sequence[TableCell]] = []
    for rule, skew in product(RULES, SKEWS):
        pearsons, federations = _calculate_pearsons(runs, rule, skew), runs[skew].values()
        payouts = [federation.payouts[rule] for federation in federations]
        claims = min(
            _correlate_revenue(p, _normalize_shares([payee.claimed for payee in p.parties]))
            for p in payouts
        )
        quality = fmean(federation.map50 or 0 for federation in federations)
        rows.append([rule, skew, fmean(pearsons), min(pearsons), claims, quality])
    return ResultTable(
        "Pearson of revenue with cost plus contribution, and its lowest with the claims",
        ["rule", "skew", "mean", "lowest", "claims", "test mAP"],
        rows,
        decimals=4,
    )


def _build_payee_table(runs: _Runs, seed: int) -> ResultTable:
    rows: list[Sequence[TableCell]] = []
    for skew in SKEWS:
        payouts = runs[skew][seed].payouts
        first = payouts["published"]
        columns = (
            first.parties,
            _calculate_cost_shares(first),
            *map(_calculate_revenue_shares, payouts.values()),
        )
        for payee, *shares in zip(*columns, strict=True):
            aggregated_text = f"{payee.aggregated}/{payee.updates}"
            rows.append([skew, payee.images, payee.variety, aggregated_text, *shares])
    return ResultTable(
        f"Seed {seed}: each party's share of cost, and of revenue under each rule",
        ["skew", "images", "variety", "kept", "cost", *RULES],
        rows,
        decimals=3,
    )


def _check_published_pearson(runs: _Runs, rule: str, skew: str) -> ClaimCheck:
    pearsons, published = _calculate_pearsons(runs, rule, skew), PUBLISHED_PEARSON[skew]
    return ClaimCheck(
        f"The mean Pearson reaches the paper's ({skew} skew, {rule})",
        published,
        f"{fmean(pearsons):.4f} ({min(pearsons):.4f} to {max(pearsons):.4f})",
        round(fmean(pearsons), PUBLISHED_DECIMALS) >= float(published),
    )


def _check_queues_grow(runs: _Runs) -> ClaimCheck:
    """Check queue growth per epoch: the pool is claimed once an epoch, so debts fall within one."""
    grew = []
    for payout in _iter_payouts(runs):
        queues = (queue for payee in payout.parties for queue in (payee.debts, payee.waits))
        totals = [0, *map(sum, zip(*queues, strict=True))][:: payout.epoch_rounds]
        grew += [before < after for before, after in pairwise(totals)]
    return ClaimCheck(
        "The queues grow while the budget is short",
        "they grow",
        f"their total grew in {sum(grew)} of {len(grew)} epochs",
        bool(grew) and all(grew),
    )


def _check_settlement_matches(runs: _Runs, chain: ChainChoice) -> ClaimCheck:
    matching_count = sum(payout.rounds_as_planned for payout in _iter_payouts(runs))
    rounds = sum(len(payout.parties[0].debts) for payout in _iter_payouts(runs))
    claim = f"The {chain.backend_description} pays what a replay of the blocks gives, to the wei"
    return ClaimCheck(claim, "", f"{matching_count} of {rounds} rounds", matching_count == rounds)


def _plot_results(runs: _Runs, seed: int) -> Figure:
    figure, axes = create_panels(len(SKEWS), 3)
    figure.suptitle(f"FLI on detection, with a budget of {BUDGET_FRACTION:g} of the claims")
    for row, skew in enumerate(SKEWS):
        revenue, debts, waits = axes[3 * row : 3 * row + 3]
        payees = runs[skew][seed].payouts["capped"].parties
        revenue.axline((1 / len(payees),) * 2, slope=1, color="lightgrey", zorder=1)
        for rule, marker in _MARKERS.items():
            payouts = [federation.payouts[rule] for federation in runs[skew].values()]
            fair_shares = np.ravel([_calculate_fair_shares(payout, rule) for payout in payouts])
            shares = np.ravel([_calculate_revenue_shares(payout) for payout in payouts])
            revenue.plot(fair_shares, shares, marker, fillstyle="none", label=rule)
        x_label = "share of cost plus contribution"
        label_panel(revenue, f"{skew.title()} skew, all seeds", x_label, "share of revenue")
        for payee in payees:
            rounds = range(1, len(payee.debts) + 1)
            debts.plot(rounds, [amount_wei / WEI_PER_ETHER for amount_wei in payee.debts])
            waits.plot(
                rounds,
                [amount_wei / WEI_PER_ETHER for amount_wei in payee.waits],
                label=f"{payee.images} images",
            )
        for panel, title in ((debts, "Debt Y"), (waits, "Wait Q")):
            panel.locator_params(axis="x", integer=True)
            label_panel(panel, f"{title}, capped, seed {seed}", "round", "ETH")
    return figure
