import csv
import io
import json
from collections import Counter
from datetime import UTC, datetime
from functools import cache
from itertools import combinations_with_replacement

import pytest

from bladenet.audit.contract import audit_contract
from bladenet.audit.statement import build_statement, calculate_fairness
from bladenet.errors import BadInput
from bladenet.incentives.parameters import WorkKind
from tests.chain.full_lifecycle import run_full_lifecycle

MOVEMENTS = ("funded", "staked", "credited", "withdrawn", "refunded", "slashed")


@cache
def get_contract_audit():
    return audit_contract(run_full_lifecycle().url, run_full_lifecycle().address)


@pytest.mark.parametrize(("first", "last"), list(combinations_with_replacement(range(4), 2)))
def test_the_movements_of_any_range_reconcile_opening_and_closing_totals(first, last):
    account_statement = build_statement(get_contract_audit(), first_round=first, last_round=last)
    moved = Counter()
    for line in account_statement.lines:
        moved[line.movement] += line.amount
    assert moved == Counter(
        {
            m: getattr(account_statement.closing, m) - getattr(account_statement.opening, m)
            for m in MOVEMENTS
        }
    )
    into_escrow = moved["funded"] + moved["slashed"] - moved["credited"] - moved["refunded"]
    assert account_statement.closing.in_escrow - account_statement.opening.in_escrow == into_escrow
    assert sum(earner.total for earner in account_statement.earners) == moved["credited"]


def test_each_role_earns_its_fees_once_all_debts_are_settled():
    deployment, account_statement = run_full_lifecycle(), build_statement(get_contract_audit())
    assert (account_statement.closing, account_statement.closing.unpaid_debt) == (
        get_contract_audit().totals,
        0,
    )
    for member, earner in enumerate(account_statement.earners[2:6], start=2):
        works = Counter(header.claims[member].work for header in deployment.headers)
        assert earner.validator == works[WorkKind.BALLOT] * deployment.terms.validator_fee
        assert earner.miner == works[WorkKind.PROPOSAL] * deployment.terms.miner_fee
        assert earner.total == earner.cost
    assert account_statement.fairness["cost"].pearson == pytest.approx(1)
    assert {line.rule for line in account_statement.lines if line.movement == "credited"} == {
        "crowd",
        "fee",
        "debt",
    }


def test_a_row_matches_its_transaction():
    deployment, account_statement = (
        run_full_lifecycle(),
        build_statement(
            get_contract_audit(), {run_full_lifecycle().second_buyer.address: "Grid"}, 1, 1
        ),
    )
    [row] = [row for row in account_statement.to_rows() if row["name"] == "Grid"]
    receipt = deployment.rpc.request("eth_getTransactionReceipt", row["transaction"])
    mined_at = datetime.fromtimestamp(
        deployment.rpc.get_timestamp(int(receipt["blockNumber"], 16)), UTC
    )
    assert (row["address"], row["gas"]) == (receipt["from"], int(receipt["gasUsed"], 16))
    assert (row["role"], row["rule"], row["amount_wei"]) == ("buyer", "deposit", str(10**18))
    assert datetime.fromisoformat(row["time"]) == mined_at
    assert (
        account_statement.gas == row["gas"] + account_statement.lines[0].gas
    )  # The deposit and the block.


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", '=A1,"x"\n=B1'])
def test_a_formula_in_a_name_is_escaped_in_csv(name):
    account_statement = build_statement(
        get_contract_audit(), {run_full_lifecycle().buyer.address: name}
    )
    assert {row["name"] for row in csv.DictReader(io.StringIO(account_statement.to_csv()))} == {
        "",
        f"'{name}",
    }
    assert {row["name"] for row in account_statement.to_json()["lines"]} == {"", name}


def test_csv_and_json_hold_the_same_exact_amounts():
    account_statement = build_statement(get_contract_audit(), first_round=2)
    rows = list(csv.DictReader(io.StringIO(account_statement.to_csv())))
    data = json.loads(json.dumps(account_statement.to_json(), allow_nan=False))
    assert [int(r["amount_wei"]) for r in rows if r["role"] != "total"] == [
        x.amount for x in account_statement.lines
    ]
    assert [int(r["amount_wei"]) for r in data["lines"]] == [
        x.amount for x in account_statement.lines
    ]
    for end in ("opening", "closing"):
        assert {r["movement"]: r["amount_wei"] for r in rows if r["rule"] == end} == data[end]
    assert data["closing"]["balance"] == str(run_full_lifecycle().get_balance())


@pytest.mark.parametrize(("first", "last"), [(-1, 2), (3, 2), (0, 4)])
def test_a_range_outside_the_history_is_bad_input(first, last):
    with pytest.raises(BadInput, match="0 to 3"):
        build_statement(get_contract_audit(), first_round=first, last_round=last)


def test_cost_and_contribution_have_equal_weight_regardless_of_units():
    correlations = calculate_fairness([60, 50, 90], [10**18, 2 * 10**18, 7 * 10**18], [5, 3, 2])
    assert correlations["cost_plus_contribution"].pearson == pytest.approx(1)


def test_correlation_with_a_constant_is_undefined():
    assert calculate_fairness([1, 2, 3], [4, 4, 4], [0, 0, 0]) == dict.fromkeys(
        calculate_fairness([], [], [])
    )
