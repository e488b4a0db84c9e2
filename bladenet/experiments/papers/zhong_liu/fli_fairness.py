"""Zhong & Liu's FLI experiment: does revenue follow cost plus contribution on a short budget?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise, product
from statistics import correlation, fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bladenet.bootstrap import payout_plan
from bladenet.experiments.output import create_panels, label_panel
from bladenet.experiments.papers.registry import ChainChoice, ExperimentOptions
from bladenet.experiments.papers.results import ClaimCheck, ExperimentResult, ResultTable, TableCell
from bladenet.experiments.papers.zhong_liu.fli_market import (
    FliMarket,
    settle_markets,
    simulate_payouts,
)
from bladenet.incentives.contribution import (
    calculate_blended_shares,
    calculate_proportional_shares,
    to_ppm,
)

# From Zhong & Liu.
MIXED_IMAGES, MIXED_SCENES = (685, 1215, 1030, 785, 325), (1, 3, 2, 2, 1)
CONCENTRATION = 5
PUBLISHED_PEARSON = {"quantity": "0.999", "mixed": "1.000"}
TARGET_PEARSON = 0.999
# Chosen by bladenet. Budgets are multiples of a round's total cost, omegas of its total claim.
TOTAL_COST_WEI = 10**18
ROUNDS, TRIAL_COUNT = 20, 20
BUDGET, BUDGETS = 0.8, (0.1, 0.25, 0.5, 0.8, 1.0, 1.5, 2.0, 3.0)
OMEGA, OMEGAS = float(payout_plan.OMEGA), (0.0, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0)

SKEWS = tuple(PUBLISHED_PEARSON)
MEASURES = ("blend", "size", "unrelated")
VARIANTS = ("default", "published")

_COLOURS = {"default": "black", "published": "crimson"}
_MIN_PLOTTED_GAP = 1e-5


@dataclass(frozen=True)
class _ProviderShares:
    """Each provider's share of cost and of contribution; both sequences sum to 1."""

    costs: Sequence[Fraction]
    contributions: Sequence[Fraction]

    def build_market(self, variant: str, budget: float = BUDGET, omega: float = OMEGA) -> FliMarket:
        pool = TOTAL_COST_WEI if variant == "default" else 0
        return FliMarket(
            costs=[int(share * TOTAL_COST_WEI) for share in self.costs],
            shares_ppm=[to_ppm(share) for share in self.contributions],
            pool=pool,
            budget=round(budget * TOTAL_COST_WEI),
            omega=round(omega * (TOTAL_COST_WEI + pool)),
            capped=variant == "default",
            rounds=ROUNDS,
        )

    def calculate_fair_shares(self) -> list[float]:
        """Return each provider's share of cost plus contribution."""
        return [float(sum(pair)) / 2 for pair in zip(self.costs, self.contributions, strict=True)]


# The draws for each skew and contribution measure.
_Scenarios = Mapping[tuple[str, str], Sequence[_ProviderShares]]
# The lowest Pearson of any draw, by variant and skew, then by the value of the swept setting.
_Sweep = Mapping[tuple[str, str], Mapping[float, float]]


def run_experiment(options: ExperimentOptions) -> ExperimentResult:
    """Correlate FLI revenue with cost plus contribution over skews, budgets and omegas."""
    scenarios = _generate_scenarios(np.random.default_rng(options.seed))
    pearsons = {
        (measure, variant, skew): _calculate_pearsons(scenarios[skew, measure], variant)
        for measure, variant, skew in product(MEASURES, VARIANTS, SKEWS)
    }
    by_budget = _sweep_setting(scenarios, "budget", BUDGETS)
    by_omega = _sweep_setting(scenarios, "omega", OMEGAS)
    examples = {skew: scenarios[skew, "unrelated"][0] for skew in SKEWS}
    markets = [example.build_market(v) for example, v in product(examples.values(), VARIANTS)]
    return ExperimentResult(
        setup=[
            f"Five providers, {ROUNDS} rounds, {TRIAL_COUNT} draws. Quantity skew: Dirichlet"
            f"({CONCENTRATION}) sizes and equal variety. Mixed skew: {list(MIXED_IMAGES)} images "
            f"of {list(MIXED_SCENES)} scenes.",
            "Cost is the blend of size and variety. Contribution is that same blend, or size "
            f"alone, or unrelated: a Dirichlet({CONCENTRATION}) draw of its own. Both add up to 1.",
            "A published claim is the cost. A default claim is cost plus contribution, each "
            "totalling 1 ETH a round.",
            f"Unless swept, budget = {BUDGET:g} x total cost, and omega = {OMEGA:g} x total claim.",
        ],
        tables={
            "pearson": ResultTable(
                "Pearson of total revenue with cost plus contribution",
                ["contribution", "variant", "skew", "mean", "lowest"],
                [[*case, fmean(values), min(values)] for case, values in pearsons.items()],
                decimals=4,
            ),
            "budget": _build_sweep_table("budget / cost", by_budget),
            "omega": _build_sweep_table("omega / claim", by_omega),
            "queues": _build_queue_table(examples["mixed"]),
        },
        plots={"fli": _plot_results(examples["mixed"], by_budget, by_omega)},
        checks=[
            *(_check_target_pearson(pearsons, *case) for case in product(MEASURES, VARIANTS)),
            _check_queues_grow(markets),
            _check_settlement_matches(markets, options.chain),
        ],
        differences=[
            "The paper gives no budget or omega, so ours are chosen, as is the number of rounds.",
            "Where contribution is the same blend as cost, as we read the paper, any rule that "
            "pays in proportion scores 1. Under quantity skew size is no harder, since cost is "
            "linear in it. The unrelated contributions are the demanding test.",
            "On a short budget the queues come to outweigh omega, and pay drifts towards the "
            "claims. That is why the default puts contribution into the claim. Omega then counts "
            "it a second time in the early rounds, so runs post a small one.",
        ],
    )


def _generate_scenarios(rng: np.random.Generator) -> _Scenarios:
    def sample_sizes() -> list[int]:
        shares = rng.dirichlet([CONCENTRATION] * len(MIXED_IMAGES))
        return [round(share * sum(MIXED_IMAGES)) for share in shares.tolist()]

    scenarios: dict[tuple[str, str], list[_ProviderShares]] = {
        k: [] for k in product(SKEWS, MEASURES)
    }
    for _ in range(TRIAL_COUNT):
        partitions: dict[str, tuple[Sequence[int], Sequence[int]]] = {
            "quantity": (sample_sizes(), [1] * len(MIXED_IMAGES)),
            "mixed": (MIXED_IMAGES, MIXED_SCENES),
        }
        for skew, (images, scenes) in partitions.items():
            costs = calculate_blended_shares(images, scenes)
            scenarios[skew, "blend"].append(_ProviderShares(costs, costs))
            scenarios[skew, "size"].append(
                _ProviderShares(costs, calculate_proportional_shares(images))
            )
            scenarios[skew, "unrelated"].append(
                _ProviderShares(costs, calculate_proportional_shares(sample_sizes()))
            )
    return scenarios


def _calculate_payments(market: FliMarket) -> list[list[int]]:
    return [[payout.pay for payout in payouts] for payouts in simulate_payouts(market)]


def _calculate_revenue_shares(market: FliMarket) -> list[float]:
    totals = [sum(payments) for payments in zip(*_calculate_payments(market), strict=True)]
    return [float(share) for share in calculate_proportional_shares(totals)]


def _calculate_pearsons(
    trials: Sequence[_ProviderShares], variant: str, **settings: float
) -> list[float]:
    return [
        correlation(
            _calculate_revenue_shares(providers.build_market(variant, **settings)),
            providers.calculate_fair_shares(),
        )
        for providers in trials
    ]


def _sweep_setting(scenarios: _Scenarios, setting: str, values: Sequence[float]) -> _Sweep:
    return {
        (variant, skew): {
            value: min(
                _calculate_pearsons(scenarios[skew, "unrelated"], variant, **{setting: value})
            )
            for value in values
        }
        for variant, skew in product(VARIANTS, SKEWS)
    }


def _build_sweep_table(setting: str, sweep: _Sweep) -> ResultTable:
    values = next(iter(sweep.values()))
    return ResultTable(
        f"The lowest Pearson by {setting}, with unrelated contributions",
        [setting, *(f"{variant} {skew}" for variant, skew in sweep)],
        [[f"{value:g}", *(lowest[value] for lowest in sweep.values())] for value in values],
        decimals=4,
    )


def _build_queue_table(providers: _ProviderShares) -> ResultTable:
    rows: list[Sequence[TableCell]] = []
    for variant in VARIANTS:
        market = providers.build_market(variant)
        inputs = (map(float, providers.costs), map(float, providers.contributions))
        shares = zip(*inputs, _calculate_revenue_shares(market), strict=True)
        for number, (provider_shares, last) in enumerate(
            zip(shares, simulate_payouts(market)[-1], strict=True), 1
        ):
            queues = (last.queues.debt / TOTAL_COST_WEI, last.queues.wait / TOTAL_COST_WEI)
            rows.append([variant, number, *provider_shares, *queues])
    return ResultTable(
        "One draw, mixed skew, unrelated contributions: shares, and the last queues in ETH",
        ["variant", "provider", "cost", "contribution", "revenue", "debt Y", "wait Q"],
        rows,
        decimals=3,
    )


def _check_target_pearson(
    pearsons: Mapping[tuple[str, str, str], Sequence[float]], measure: str, variant: str
) -> ClaimCheck:
    lowest = {skew: min(pearsons[measure, variant, skew]) for skew in SKEWS}
    published = ", ".join(f"{skew} {value}" for skew, value in PUBLISHED_PEARSON.items())
    return ClaimCheck(
        f"Pearson reaches {TARGET_PEARSON} in every draw ({measure} contribution, {variant})",
        published if measure == "blend" else "",
        ", ".join(f"{skew} {pearson:.4f}" for skew, pearson in lowest.items()),
        min(lowest.values()) >= TARGET_PEARSON,
    )


def _check_queues_grow(markets: Sequence[FliMarket]) -> ClaimCheck:
    totals = [
        [sum(payout.queues.debt + payout.queues.wait for payout in payouts) for payouts in history]
        for history in map(simulate_payouts, markets)
    ]
    grew = [before < after for series in totals for before, after in pairwise(series)]
    return ClaimCheck(
        "The queues grow while the budget is short",
        "they grow",
        f"their total grew in {sum(grew)} of {len(grew)} steps",
        all(grew),
    )


def _check_settlement_matches(markets: Sequence[FliMarket], chain: ChainChoice) -> ClaimCheck:
    matches = np.equal(
        settle_markets(markets, chain), [_calculate_payments(market) for market in markets]
    )
    return ClaimCheck(
        f"The {chain.backend_description} pays the same, to the wei",
        "",
        f"{matches.sum()} of {matches.size} payments, in {len(markets)} federations",
        bool(matches.all()),
    )


def _plot_results(example: _ProviderShares, by_budget: _Sweep, by_omega: _Sweep) -> Figure:
    figure, (revenue, budgets, omegas, *lower) = create_panels(2, 3)
    figure.suptitle("FLI with contributions unrelated to cost; single draws are under mixed skew")
    equal_share = 1 / len(example.costs)
    revenue.axline((equal_share, equal_share), slope=1, color="lightgrey", zorder=1)
    for variant, marker in zip(VARIANTS, "ox", strict=True):
        shares = _calculate_revenue_shares(example.build_market(variant))
        revenue.plot(
            example.calculate_fair_shares(), shares, marker, color=_COLOURS[variant], label=variant
        )
    revenue.locator_params(nbins=5)
    label_panel(revenue, "One draw", "share of cost plus contribution", "share of revenue")
    _plot_sweep(budgets, by_budget, "budget / cost")
    _plot_sweep(omegas, by_omega, "ω / claim")

    history = simulate_payouts(example.build_market("default"))
    series = {
        "Pay per round": [[payout.pay for payout in payouts] for payouts in history],
        "Debt Y": [[payout.queues.debt for payout in payouts] for payouts in history],
        "Wait Q": [[payout.queues.wait for payout in payouts] for payouts in history],
    }
    names = [f"provider {number + 1}" for number in range(len(example.costs))]
    for panel, (title, wei) in zip(lower, series.items(), strict=True):
        ether = np.array(wei, dtype=float) / TOTAL_COST_WEI
        panel.plot(range(1, ROUNDS + 1), ether, label=names if title == "Debt Y" else None)
        for line in panel.lines[1::2]:
            line.set_linestyle("--")  # Lines of providers with equal claims would overlap.
        panel.locator_params(axis="x", integer=True)
        label_panel(panel, f"{title}, default", "round", "ETH")
    return figure


def _plot_sweep(panel: Axes, sweep: _Sweep, setting: str) -> None:
    """Plot `sweep` on a log scale of 1 - Pearson, since the relevant values are all near 1."""
    for (variant, skew), lowest in sweep.items():
        gaps = [max(1 - pearson, _MIN_PLOTTED_GAP) for pearson in lowest.values()]
        style = ".-" if skew == "quantity" else ".--"
        panel.plot(list(lowest), gaps, style, color=_COLOURS[variant], label=f"{variant}, {skew}")
    panel.axhline(1 - TARGET_PEARSON, color="grey", linestyle=":")
    panel.set(yscale="log", ylim=(2, _MIN_PLOTTED_GAP / 2))
    ticks = {1: "0", 1e-1: "0.9", 1e-2: "0.99", 1e-3: "0.999", 1e-4: "0.9999"}
    panel.set_yticks([*ticks, _MIN_PLOTTED_GAP], [*ticks.values(), "≥ 0.99999"])
    panel.minorticks_off()
    label_panel(
        panel, f"Worst of {TRIAL_COUNT} draws", setting, f"Pearson (target {TARGET_PEARSON})"
    )
