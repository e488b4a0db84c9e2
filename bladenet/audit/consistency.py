"""Checks that a ledger and its contract are consistent with each other."""

from collections.abc import Iterator
from itertools import zip_longest

from bladenet.audit.contract import ContractAudit
from bladenet.audit.findings import Finding
from bladenet.audit.ledger import LedgerAudit
from bladenet.consensus.genesis import Genesis
from bladenet.primitives.signing import Domain


def matches_contract(genesis: Genesis, domain: Domain, contract_audit: ContractAudit) -> bool:
    """Return whether the audited contract was deployed with `genesis`, at `domain`."""
    stakes = {line.owner: line.amount for line in contract_audit.lines if line.movement == "staked"}
    return (
        (genesis.digest, genesis.model, domain)
        == (contract_audit.genesis, contract_audit.initial_model, contract_audit.domain)
        and genesis.terms == contract_audit.terms
        and [member.offer for member in genesis.members] == contract_audit.founders
        and all(
            stakes.get(founder.address, founder.stake) >= founder.stake
            for founder in genesis.members
        )
    )


def find_inconsistencies(
    ledger_audit: LedgerAudit, contract_audit: ContractAudit, *, ledger_lags: bool, chain_lags: bool
) -> Iterator[Finding]:
    """Yield findings where the genesis or blocks of `ledger_audit` and `contract_audit` differ.

    `ledger_lags` tolerates a node that is behind its chain, and `chain_lags` an interrupted run
    whose chain is behind its ledger.
    """
    if not matches_contract(ledger_audit.state.genesis, ledger_audit.state.domain, contract_audit):
        yield Finding(0, None, "WrongGenesis", "the contract was founded on another genesis")
    headers = [final.block.header for final in ledger_audit.blocks]
    for height, (stored, final) in enumerate(zip_longest(headers, contract_audit.headers), start=1):
        if stored and final and stored != final:
            yield Finding(height, None, "WrongBlock", "the contract made another block final")
        elif not stored and ledger_audit.is_valid and not ledger_lags:
            yield Finding(height, None, "MissingBlock", "it is final, and not in the ledger")
        elif not final and not chain_lags:
            yield Finding(height, None, "NotFinal", "the contract has not made this block final")
        else:
            continue
        return
