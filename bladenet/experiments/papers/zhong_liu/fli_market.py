"""FLI payouts for providers with constant claims: simulated, or settled by a backend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from bladenet.chain.contract_settlement import ContractSettlement
from bladenet.chain.local import LocalChain
from bladenet.chain.local_domain import compute_local_domain
from bladenet.chain.memory_settlement import InMemorySettlement
from bladenet.chain.settlement import DeploymentArguments, SettlementBackend
from bladenet.consensus.header import Header
from bladenet.experiments.papers.registry import ChainChoice
from bladenet.incentives import fli
from bladenet.incentives.parameters import (
    PPM,
    Admission,
    Claim,
    FederationParameters,
    PayoutRule,
    WorkKind,
)
from bladenet.primitives.signing import SigningKey

_NO_DIGEST = bytes(32)  # These blocks carry claims only: no body and no model.
_ONE_SECOND_MS = 1000
_DAY_SECONDS = 24 * 3600


@dataclass(frozen=True)
class FliMarket:
    """FLI parameters, in wei per round. A provider claims its cost and its share of `pool`."""

    costs: Sequence[int]
    shares_ppm: Sequence[int]
    pool: int
    budget: int
    omega: int
    capped: bool
    rounds: int


def simulate_payouts(market: FliMarket) -> list[list[fli.Payout]]:
    """Return each round's payouts in `market`, with the queues that a backend does not expose."""
    payees = [
        fli.Payee(fli.Queues(), cost + market.pool * share // PPM, share)
        for cost, share in zip(market.costs, market.shares_ppm, strict=True)
    ]
    history = []
    for _ in range(market.rounds):
        payouts = fli.distribute_budget(payees, market.budget, market.omega, capped=market.capped)
        payees = [p._replace(queues=paid.queues) for p, paid in zip(payees, payouts, strict=True)]
        history.append(payouts)
    return history


def settle_markets(markets: Sequence[FliMarket], chain: ChainChoice) -> list[list[list[int]]]:
    """Return the wei credited on `chain`, by market, round and provider.

    Each of `markets` is a separate federation.
    """
    with _open_backend_factory(chain) as create_backend:
        return [
            _settle_market(market, market_index, create_backend)
            for market_index, market in enumerate(markets)
        ]


@contextmanager
def _open_backend_factory(
    chain: ChainChoice,
) -> Iterator[Callable[[DeploymentArguments], SettlementBackend]]:
    if chain is ChainChoice.NONE:
        yield InMemorySettlement
        return
    with LocalChain("ganache", None) as local:
        yield lambda deployment: ContractSettlement(local.url, deployment)


def _settle_market(
    market: FliMarket,
    market_index: int,
    create_backend: Callable[[DeploymentArguments], SettlementBackend],
) -> list[list[int]]:
    deployment = _build_deployment_arguments(market, market_index)
    backend, domain = create_backend(deployment), compute_local_domain(deployment.buyer)
    backend.deploy_contract()
    claims = tuple(
        Claim(member.address, WorkKind.UPDATE, share)
        for member, share in zip(deployment.members, market.shares_ppm, strict=True)
    )
    parent, history = deployment.genesis, []
    for height in range(1, market.rounds + 1):
        header = Header(height, 0, parent, _NO_DIGEST, _NO_DIGEST, claims)
        endorsements = [
            member.sign(domain, header.to_endorsement_statement()) for member in deployment.members
        ]
        credited = backend.finalise_block(header, endorsements)
        history.append([credited.get(claim.payee, 0) for claim in claims])
        parent = header.compute_digest()
    return history


def _build_deployment_arguments(market: FliMarket, market_index: int) -> DeploymentArguments:
    # The contract requires payees and endorsers in address order.
    keys = (SigningKey.from_seed(market_index, f"provider {i}") for i in range(len(market.costs)))
    members = sorted(keys, key=lambda key: key.address)
    # Only the compute rule posts an amount per member, so each cost is the price of one second
    # saved. FLI shares the budget in the same way under every rule.
    admissions = [
        Admission(member.address, price_per_second=cost, turn_budget=cost)
        for member, cost in zip(members, market.costs, strict=True)
    ]
    parameters = FederationParameters(
        rounds=market.rounds,
        round_seconds=_DAY_SECONDS,
        min_interval_seconds=0,
        stall_seconds=2 * _DAY_SECONDS,
        unbond_seconds=0,
        min_stake=1,
        round_cap=market.budget,
        worker_fee=0,
        validator_fee=0,
        miner_fee=0,
        rule=PayoutRule.COMPUTE,
        capped=market.capped,
        omega=market.omega,
        pool=market.pool,
        accuracy_rate=0,
        freshness_rate=0,
        min_work_ms=1,
        max_work_ms=_ONE_SECOND_MS,
    )
    buyer, escrow = SigningKey.from_seed(market_index, "buyer"), market.rounds * market.budget
    return DeploymentArguments(
        _NO_DIGEST, _NO_DIGEST, parameters, admissions, members, buyer, escrow
    )
