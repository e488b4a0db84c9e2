"""Solidity and Python agree to the wei."""

import itertools
import random
from functools import cache

import pytest
from msgspec.structs import replace

from bladenet.chain.dev_chain import DevChainClient
from bladenet.chain.events import extract_credits
from bladenet.chain.memory_settlement import InMemorySettlement
from bladenet.chain.rpc import RpcClient, Transaction
from bladenet.chain.statements import create_admission_statement
from bladenet.consensus.header import Header
from bladenet.incentives import fli
from bladenet.incentives.accounts import SettlementEntry
from bladenet.incentives.parameters import (
    MAX_ACCOUNTS,
    MAX_AMOUNT,
    MAX_RATES,
    MAX_ROUNDS,
    PPM,
    Admission,
    Claim,
    PayoutRule,
    WorkKind,
)
from bladenet.incentives.prices import PriceList
from scripts.support.federations import ETHER, MILLI, TERMS, make_claims, sort_by_address
from tests.chain.chains import (
    DeployedFederation,
    get_shared_chain_url,
    make_unique_deployment,
    on_both_chains,
)
from tests.chain.fli_histories import (
    VECTORS,
    calculate_payouts,
    generate_history,
    make_worst_case_round,
    parse_rounds,
)
from tests.chain.harness import FLI_HARNESS, deploy_test_contract
from tests.support.size import FULL_SIZE

RATES = ("worker_fee", "validator_fee", "miner_fee", "pool", "accuracy_rate", "freshness_rate")


@cache
def deploy_fli_harness(kind):
    rpc, key = RpcClient(get_shared_chain_url(kind)), make_unique_deployment().buyer
    DevChainClient(rpc).fund_account(key.address)
    return rpc, deploy_test_contract(rpc, key, FLI_HARNESS)


def run_in_solidity(rounds, omega, capped, kind="anvil"):
    rpc, address = deploy_fli_harness(kind)
    call = Transaction(address, FLI_HARNESS.encode_call("run", rounds, omega, capped), 25_000_000)
    return [list(paid) for paid in FLI_HARNESS.decode_result("run", rpc.call(call))]


def run_in_python(rounds, omega, capped):
    history = calculate_payouts(rounds, omega, capped)
    return [[(p.pay, p.queues.debt, p.queues.wait) for p in paid] for paid in history]


@on_both_chains
@pytest.mark.parametrize("variant", ["capped", "published"])
def test_solidity_gives_the_expected_fli_values(kind, variant):
    for case in VECTORS:
        expected = [
            [
                tuple(map(int, payee))
                for payee in zip(r["pay"], r["Y_after"], r["Q_after"], strict=True)
            ]
            for r in case["expected_wei_per_round"][variant]
        ]
        actual = run_in_solidity(
            parse_rounds(case), int(case["omega_wei"]), variant == "capped", kind
        )
        assert actual == expected, case["name"]


@pytest.mark.parametrize("capped", [True, False])
def test_solidity_and_python_agree_on_random_fli_histories(capped):
    for seed in range(1000 if FULL_SIZE else 150):
        rounds, omega = generate_history(random.Random(seed))
        assert run_in_solidity(rounds, omega, capped) == run_in_python(rounds, omega, capped), seed


@pytest.mark.parametrize("capped", [True, False])
def test_fli_does_not_overflow_at_the_maximum_payee_count_and_amounts(capped):
    """Python's integers are unbounded, and the assembly would wrap silently."""
    max_amount, rng = 2**120 - 1, random.Random(0)
    costs = [max_amount // 2 >> rng.choice([0, 0, 0, 1, 9, 20]) for _ in range(MAX_ACCOUNTS)]
    shares = [rng.randrange(PPM // MAX_ACCOUNTS) for _ in costs]
    rounds = [(max_amount, costs, shares)] * 2
    assert run_in_solidity(rounds, max_amount, capped) == run_in_python(rounds, max_amount, capped)


def test_contrived_debts_stop_after_the_last_pass_and_leave_little_unspent(monkeypatch):
    *only_round, omega = make_worst_case_round(30)
    [bounded] = run_in_python([only_round], omega, True)
    assert run_in_solidity([only_round], omega, True) == [bounded]
    monkeypatch.setattr(fli, "MAX_PASSES", 30)
    assert run_in_python([only_round], omega, True) != [bounded]
    assert 0 <= only_round[0] - sum(pay for pay, *_ in bounded) < omega >> 16


def test_the_limits_keep_an_account_within_its_packed_fields():
    max_cost = 0
    for rule, rate in itertools.product(PayoutRule, RATES):
        rates = dict.fromkeys(RATES, 0) | {rate: MAX_RATES}
        terms = replace(TERMS, rule=rule, min_work_ms=1, max_work_ms=2**32 - 1, **rates)
        prices = PriceList(terms, [Admission(bytes(20), MAX_AMOUNT, MAX_AMOUNT)])
        max_cost = max(
            max_cost, *prices.calculate_costs([Claim(bytes(20), WorkKind.UPDATE, PPM, PPM, PPM)])
        )
    claimed, credit = MAX_ROUNDS * max_cost, (1 + MAX_ACCOUNTS) * MAX_AMOUNT
    queues = fli.Queues(claimed, claimed + max_cost, claimed, MAX_ROUNDS)
    _, first, second = SettlementEntry(bytes(20), credit, queues).to_words()
    assert (first >> 8 & 2**104 - 1, first >> 112 & 2**24 - 1) == (credit, MAX_ROUNDS)
    assert (first >> 136 & 2**120 - 1, second & 2**120 - 1) == (claimed, claimed)
    assert (second >> 120 & 2**120 - 1, second >> 240) == (queues.wait, 1)
    assert MAX_ACCOUNTS * claimed < 2**128  # `unpaidDebt`.


def deploy_random_federation(rng):
    scale = rng.choice([20, 10**6, 10**16, MAX_RATES // len(RATES)])
    return DeployedFederation(
        members=rng.randint(3, 6),
        budget=rng.randrange(1, scale * rng.choice([3, 50])),
        rounds=rng.randint(2, 7),
        rule=rng.choice(list(PayoutRule)),
        capped=rng.random() < 0.7,
        round_cap=rng.randrange(scale * rng.choice([1, 4, 30])),
        omega=rng.randrange(scale * 10),
        min_work_ms=rng.choice([1, 700]),
        max_work_ms=rng.choice([0, 9000, 2**32 - 1]),
        posted_at_once=rng.choice([0, 4, 512]),
        **{rate: rng.randrange(scale) for rate in RATES},
    )


def generate_claim(rng, member, member_count):
    work, share = rng.choice([0, 1, 1, 1, 2, 3, 15]), rng.randrange(PPM // member_count + 1)
    accuracy, freshness = (rng.choice([0, rng.randrange(PPM), 2**20 - 1]) for _ in range(2))
    elapsed_ms = rng.choice([0, rng.randrange(12_000), 2**32 - 1])
    return Claim(member.address, work, share, accuracy, freshness, elapsed_ms)


def test_contract_and_model_agree_on_random_histories():
    for seed in range(1000 if FULL_SIZE else 15):
        rng = random.Random(seed)
        rpc = RpcClient(get_shared_chain_url())
        snapshot = rpc.request("evm_snapshot")
        f = deploy_random_federation(rng)
        memory, head = InMemorySettlement(f.deployment), f.deployment.genesis
        memory.deploy_contract()
        for height in range(1, f.terms.rounds + 1):
            claims = tuple(generate_claim(rng, member, len(f.members)) for member in f.members)
            header = Header(height, 0, head, rng.randbytes(32), rng.randbytes(32), claims)
            block, head = (
                (header, f.sign_statement(header.to_endorsement_statement())),
                header.compute_digest(),
            )
            settled = f.contract.finalise_block(f.buyer, *block)
            assert extract_credits(*settled[:2]) == memory.finalise_block(*block), seed
        closing = f.contract.close(f.buyer, memory.contract_model.list_debtors())
        assert extract_credits(*closing[:2]) == memory.close(), seed
        for member, account in memory.contract_model.accounts.items():
            assert f.contract.read_account(member) == account, seed
        assert f.contract.read_withdrawable(
            f.buyer.address
        ) == memory.contract_model.calculate_withdrawal(f.buyer.address, 0)
        rpc.request("evm_revert", snapshot)  # Keeps the chain small.


def test_contract_and_model_scale_costs_above_the_claim_cap_equally():
    f = DeployedFederation(rule=PayoutRule.COMPUTE, round_cap=7 * MILLI + 1)
    memory, newcomer = InMemorySettlement(f.deployment), f.create_funded_key(ETHER)
    memory.deploy_contract()
    admission = Admission(newcomer.address, ETHER, ETHER + 1)
    f.contract.admit(f.buyer, admission, f.sign_statement(create_admission_statement(admission)))
    f.contract.join(newcomer, ETHER)
    memory.contract_model.admit(admission)
    memory.contract_model.join(newcomer.address, ETHER)
    claims = make_claims(sort_by_address([*f.members, newcomer]), 1, [WorkKind.UPDATE])
    header = Header(1, 0, f.deployment.genesis, bytes(32), bytes(32), claims)
    block = (header, f.sign_statement(header.to_endorsement_statement()))
    assert extract_credits(*f.contract.finalise_block(f.buyer, *block)) == memory.finalise_block(
        *block
    )
    assert {
        member: f.contract.read_account(member) for member in memory.contract_model.accounts
    } == memory.contract_model.accounts
    totals = memory.contract_model.totals
    assert (
        0 <= f.contract.call_view("claimCap") - totals.credited - totals.unpaid_debt < len(claims)
    )
