"""Worked examples. tests/chain/test_stateful.py compares the model with the contract."""

import copy
import pickle

import pytest
from msgspec.structs import replace

from bladenet.incentives.accounts import Totals
from bladenet.incentives.contract_model import ContractModel, ContractRevertError
from bladenet.incentives.parameters import Admission, Claim, WorkKind
from scripts.support.federations import TERMS

A, B, C, BUYER, OTHER_BUYER = (bytes([n]) * 20 for n in range(1, 6))
SMALL_PARAMETERS = replace(
    TERMS, min_stake=50, worker_fee=40, validator_fee=30, miner_fee=20, pool=0, omega=0
)
ROUND_CLAIMS = [Claim(A, WorkKind.UPDATE), Claim(B, WorkKind.BALLOT), Claim(C, WorkKind.PROPOSAL)]


def make_funded_model(budget, **terms):
    model = ContractModel(
        replace(SMALL_PARAMETERS, **terms), [Admission(A), Admission(B), Admission(C)]
    )
    model.fund(BUYER, budget)
    for member in (A, B, C):
        model.join(member, 50)
    return model


def test_debts_queue_until_a_top_up_and_refunds_follow_deposits():
    model = make_funded_model(45)
    assert model.settle(ROUND_CLAIMS) == {A: 20, B: 15, C: 10}
    assert model.totals.unpaid_debt == 45
    model.fund(OTHER_BUYER, 135)
    assert model.close(model.list_debtors()) == {A: 20, B: 15, C: 10}
    assert model.withdraw(BUYER, 0) == (0, 0, 23)  # A quarter of 90, rounded up.
    assert model.withdraw(OTHER_BUYER, 0) == (0, 0, 67)
    assert [model.withdraw(member, 0) for member in (A, B, C)] == [
        (40, 50, 0),
        (30, 50, 0),
        (20, 50, 0),
    ]
    assert model.totals == Totals(funded=180, staked=150, credited=90, withdrawn=240, refunded=90)


def test_exited_member_keeps_its_debt_earns_nothing_new_and_must_unbond():
    model = make_funded_model(1000, round_cap=45)
    model.settle(ROUND_CLAIMS)
    model.resign(A, now=100)
    model.settle(ROUND_CLAIMS)
    total_owed = model.get_account(A).credit + model.get_account(A).queues.debt
    assert total_owed == 40
    assert model.calculate_withdrawal(A, 100 + SMALL_PARAMETERS.unbond_seconds - 1).stake == 0
    assert model.calculate_withdrawal(A, 100 + SMALL_PARAMETERS.unbond_seconds).stake == 50


@pytest.mark.parametrize(
    ("claims", "name"),
    [
        (ROUND_CLAIMS[:2], "DebtorOmitted"),
        (ROUND_CLAIMS[::-1], "PayeesOutOfOrder"),
        ([*ROUND_CLAIMS, ROUND_CLAIMS[-1]], "PayeesOutOfOrder"),
        ([*ROUND_CLAIMS, Claim(BUYER)], "NotAPayee"),
        ([Claim(member, share_ppm=400_000) for member in (A, B, C)], "SharesExceedOne"),
    ],
)
def test_reverted_settlement_changes_no_state(claims, name):
    model = make_funded_model(45)
    model.settle(ROUND_CLAIMS)
    before = copy.deepcopy((model.accounts, model.totals))
    with pytest.raises(ContractRevertError, match=name):
        model.settle(claims)
    assert (model.accounts, model.totals) == before


def test_revert_error_keeps_its_message_through_pickling():
    error = pickle.loads(pickle.dumps(ContractRevertError("NotAPayee", b"\x01\xab", 7)))
    assert str(error) == "the contract refuses this with NotAPayee(0x01ab, 7)"
