import json

import pytest

from bladenet.audit.contract import audit_contract
from bladenet.chain import versions
from bladenet.chain.federation import FederationContract
from bladenet.chain.versions import FEDERATION, UnknownContractCodeError
from scripts.build_contracts import select_version_file
from tests.chain.full_lifecycle import run_full_lifecycle
from tests.chain.harness import FLI_HARNESS


def test_a_federation_of_an_earlier_version_still_passes_and_can_be_used(monkeypatch):
    f = run_full_lifecycle()
    monkeypatch.setattr(versions, "VERSIONS", [FEDERATION, FLI_HARNESS])
    assert audit_contract(f.url, f.address).findings == []
    assert FederationContract.from_address(f.rpc, f.address).call_view("closed")


def test_a_federation_of_a_newer_version_fails_and_gets_no_money(monkeypatch):
    f = run_full_lifecycle()
    monkeypatch.setattr(versions, "VERSIONS", [FLI_HARNESS])
    assert "upgrade bladenet" in audit_contract(f.url, f.address).findings[0].detail
    with pytest.raises(UnknownContractCodeError):
        FederationContract.from_address(f.rpc, f.address)


def test_the_build_adds_a_version_for_any_change_and_lets_the_abi_only_grow(tmp_path):
    def make_artifact(code, *functions):
        return json.dumps(
            {"runtime": code, "abi": [{"type": "function", "name": n} for n in functions]}
        )

    first = make_artifact("00", "fund")
    select_version_file(first, tmp_path).write_text(first)
    assert select_version_file(first, tmp_path).name == "Federation-1.json"
    assert (
        select_version_file(make_artifact("01", "fund", "more"), tmp_path).name
        == "Federation-2.json"
    )
    with pytest.raises(SystemExit, match="fund must stay"):
        select_version_file(make_artifact("01", "pay"), tmp_path)
