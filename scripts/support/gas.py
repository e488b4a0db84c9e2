"""Measures the gas of a whole run, for the tests and the benchmark."""

from collections import defaultdict
from dataclasses import replace

from msgspec import structs

from bladenet.audit.transactions import group_events_by_call
from bladenet.chain.contract_settlement import ContractSettlement
from bladenet.chain.federation import FederationContract
from bladenet.incentives.parameters import PayoutRule, WorkKind
from bladenet.incentives.prices import PriceList
from scripts.support.federations import make_claims, make_deployment, settle_full_run

# The percentage of a round's costs that its cap covers.
CAPS_PERCENT = {"ample": 1000, "short": 90, "scarce": 30}


def measure_gas_by_call(url: str, members: int, rule: PayoutRule, cap: str) -> dict[str, list[int]]:
    """Return the gas per function over three rounds in which all `members` claim an update."""
    deployment = make_deployment(f"gas/{members}/{rule}/{cap}", members, 10**21, rule=rule)
    prices = PriceList(deployment.terms, deployment.admissions)
    cost = sum(prices.calculate_costs(make_claims(deployment.members, 1, [WorkKind.UPDATE])))
    # A heavy weight on contribution settles some members early, which takes a search.
    terms = structs.replace(
        deployment.terms, round_cap=cost * CAPS_PERCENT[cap] // 100, omega=4 * cost
    )
    deployment = replace(deployment, terms=terms)
    settlement = ContractSettlement(url, deployment)
    settle_full_run(settlement, deployment, works=[WorkKind.UPDATE])
    return collect_gas_used(settlement.federation)


def collect_gas_used(federation: FederationContract) -> dict[str, list[int]]:
    """Return the gas of each transaction so far, by the function that it called."""
    used = defaultdict(list)
    calls = group_events_by_call(federation, federation.read_events())
    for mined in {call.transaction.hash: call.transaction for call in calls}.values():
        used[mined.function or "deployment"].append(mined.gas)
    return used
