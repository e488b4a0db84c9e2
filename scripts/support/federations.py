"""Synthetic federations, and the blocks that their members would endorse."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from bladenet.chain.local_domain import compute_local_domain
from bladenet.chain.settlement import DeploymentArguments, SettlementBackend
from bladenet.consensus.header import Header
from bladenet.incentives.parameters import (
    PPM,
    Admission,
    Claim,
    FederationParameters,
    PayoutRule,
    WorkKind,
)
from bladenet.primitives.signing import Domain, SigningKey, Statement, hash_words
from bladenet.primitives.types import Address, Signature

ETHER = 10**18
MILLI = 10**15

TERMS = FederationParameters(
    rounds=3,
    round_seconds=600,
    min_interval_seconds=0,
    stall_seconds=86_400,
    unbond_seconds=3_600,
    min_stake=ETHER,
    round_cap=ETHER,
    worker_fee=2 * MILLI,
    validator_fee=3 * MILLI,
    miner_fee=5 * MILLI,
    rule=PayoutRule.FLI,
    capped=True,
    omega=50 * MILLI,
    pool=100 * MILLI,
    accuracy_rate=20 * MILLI,
    freshness_rate=7 * MILLI,
    min_work_ms=500,
    max_work_ms=10_000,
)

MIXED_WORK = (WorkKind.UPDATE, WorkKind.BALLOT, WorkKind.UPDATE, WorkKind.PROPOSAL)


def make_deployment(
    name: str, members: int = 4, budget: int = 10 * ETHER, **terms: Any
) -> DeploymentArguments:
    """Build a deployment. `name` seeds the keys, so different names can share a chain."""
    keys = sort_by_address(SigningKey.from_seed(i, name) for i in range(members))
    admissions = [
        Admission(key.address, (i % 5 + 1) * MILLI, 30 * MILLI) for i, key in enumerate(keys)
    ]
    buyer = SigningKey.from_seed(0, f"{name}/buyer")
    parameters = replace(TERMS, **terms)
    return DeploymentArguments(
        hash_words(1), hash_words(2), parameters, admissions, keys, buyer, budget
    )


def sort_by_address(keys: Iterable[SigningKey]) -> list[SigningKey]:
    return sorted(keys, key=lambda key: key.address)


def sign_with_keys(
    keys: Iterable[SigningKey], domain: Domain, statement: Statement
) -> list[Signature]:
    return [key.sign(domain, statement) for key in sort_by_address(keys)]


def make_claims(
    members: Sequence[SigningKey], height: int, works: Sequence[WorkKind] = MIXED_WORK
) -> tuple[Claim, ...]:
    randrange = random.Random(height).randrange
    return tuple(
        Claim(
            member.address,
            works[(i + height) % len(works)],
            share_ppm=randrange(1, PPM // len(members)),
            accuracy_ppm=randrange(PPM),
            freshness_ppm=randrange(PPM),
            elapsed_ms=randrange(9_000),
        )
        for i, member in enumerate(members)
    )


def generate_blocks(
    deployment: DeploymentArguments,
    attempts: Mapping[int, int] | None = None,
    works: Sequence[WorkKind] = MIXED_WORK,
) -> Iterator[tuple[Header, list[Signature]]]:
    """Yield each round's header with all members' endorsements. `attempts` is keyed by height."""
    domain, parent = compute_local_domain(deployment.buyer), deployment.genesis
    for height in range(1, deployment.terms.rounds + 1):
        body, model = hash_words(height, 1), hash_words(height, 2)
        attempt, claims = (
            (attempts or {}).get(height, 0),
            make_claims(deployment.members, height, works),
        )
        header = Header(height, attempt, parent, body, model, claims)
        yield header, sign_with_keys(deployment.members, domain, header.to_endorsement_statement())
        parent = header.compute_digest()


def settle_full_run(
    settlement: SettlementBackend,
    deployment: DeploymentArguments,
    attempts: Mapping[int, int] | None = None,
    works: Sequence[WorkKind] = MIXED_WORK,
) -> list[Mapping[Address, int]]:
    """Settle every round of `deployment`; return the credits of each round and of the closing."""
    settlement.deploy_contract()
    credits = [
        settlement.finalise_block(*block) for block in generate_blocks(deployment, attempts, works)
    ]
    credits.append(settlement.close())
    settlement.withdraw_funds([*deployment.members, deployment.buyer])
    return credits
