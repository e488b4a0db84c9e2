"""One federation's whole lifecycle, with every kind of event, for the audit's tests."""

from functools import cache

from bladenet.chain.statements import (
    create_admission_statement,
    create_closing_statement,
    create_removal_statement,
)
from bladenet.incentives.parameters import Admission, PayoutRule
from bladenet.primitives.signing import Statement, StatementKind, hash_words
from scripts.support.federations import ETHER, MILLI, generate_blocks
from tests.chain.chains import DeployedFederation


@cache
def run_full_lifecycle(kind="anvil"):
    """Closed by a majority after three of five rounds. Members 4 and 5 have not withdrawn."""
    f = DeployedFederation(
        kind,
        members=6,
        rounds=5,
        rule=PayoutRule.CROWD,
        round_cap=40 * MILLI,
        min_interval_seconds=100,
    )
    contract, relay = f.contract, f.buyer
    first, second, third, *_ = generate_blocks(f.deployment, {2: 1})
    f.settlement.finalise_block(*first)
    f.second_buyer, newcomer = f.create_funded_key(ETHER), f.create_funded_key(ETHER)
    contract.fund(f.second_buyer, ETHER)
    f.settlement.finalise_block(*second)
    contract.withdraw_funds(f.members[3])
    admission = Admission(newcomer.address)
    contract.admit(relay, admission, f.sign_statement(create_admission_statement(admission)))
    contract.join(newcomer, ETHER)
    contract.resign(f.members[0])
    contract.remove(
        relay, newcomer.address, f.sign_statement(create_removal_statement(newcomer.address))
    )
    ballots = [Statement(StatementKind.BALLOT, 2, 0, hash_words(n)) for n in (1, 2)]
    contract.slash(relay, *((ballot, f.members[1].sign(f.domain, ballot)) for ballot in ballots))
    f.dev_chain.advance_time(100)
    contract.finalise_block(relay, *third)
    everyone = [member.address for member in f.members]
    contract.close(relay, everyone, f.sign_statement(create_closing_statement()))
    for owner in (*f.members[:4], newcomer, f.buyer, f.second_buyer):
        contract.withdraw_funds(owner)
    f.headers = [header for header, _ in (first, second, third)]
    return f
