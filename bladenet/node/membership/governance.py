"""Majority decisions: a proposal file passes among members, and the last signer submits it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

from bladenet.chain import withdrawals
from bladenet.chain.federation import FederationContract
from bladenet.chain.rpc import RpcClient, to_hex
from bladenet.chain.statements import (
    create_admission_statement,
    create_closing_statement,
    create_removal_statement,
)
from bladenet.errors import BadInput
from bladenet.incentives.contract_model import ContractRevertError
from bladenet.incentives.parameters import MIN_GOVERNORS, MIN_MEMBERS, Admission
from bladenet.node.contract.watcher import read_contract_state
from bladenet.node.federation_directory import FederationFile
from bladenet.node.membership_request import MembershipRequest
from bladenet.primitives.protocol_errors import WrongSignature
from bladenet.primitives.signing import SigningKey, Statement, recover_signer
from bladenet.primitives.types import Address, Signature
from bladenet.settings import parse_settings
from bladenet.storage.files import VersionedDocument, read_versioned, write_versioned

FORMAT = 1
CLOSING_MOTION = "close the federation"


class MultisigProposal(VersionedDocument):
    """The signatures collected so far for `motion`, which is only for people to read.

    Each signer states the motion again, and signs only that.
    """

    contract: str
    motion: str
    signatures: list[Signature]


@dataclass(frozen=True)
class SignatureCount:
    """The number of signatures that `motion` has, and the number that it needs."""

    motion: str
    signed: int
    needed: int

    @property
    def has_majority(self) -> bool:
        """Whether enough members have signed."""
        return self.signed >= self.needed


class Governance:
    """Signs and submits majority decisions with `key`."""

    def __init__(self, url: str, federation_file: FederationFile, key: SigningKey) -> None:
        rpc = RpcClient(url)
        self._federation = FederationContract.from_address(rpc, federation_file.domain.contract)
        self._federation_file, self._key = federation_file, key
        self.contract_state = read_contract_state(rpc, federation_file)

    def admit_member(self, request: MembershipRequest, proposal_path: Path) -> SignatureCount:
        """Sign the admission of `request` in `proposal_path`, and submit it at a majority.

        Under the compute game, a new member gets the founders' median price and budget.
        """
        if self._federation_file.genesis.parties:
            raise BadInput(
                "a model-fair federation takes in nobody: its genesis fixes the parties, and a "
                "new member would be a steward, who sees every model"
            )
        member, name = request.member_address, request.profile.name
        if member in self.contract_state.admitted or member in self.contract_state.departed:
            raise BadInput(f"{request.address} has been admitted before")
        if any(
            name == existing_member.name
            for existing_member in self.contract_state.admitted.values()
        ):
            raise BadInput(f"a member is already named '{name}'")
        settings = parse_settings(self._federation_file.settings)
        request.require_compatible(settings, settings.channels or request.channels)
        founders = self._federation_file.genesis.members
        prices = (
            (existing_member.offer.price_per_second, existing_member.offer.turn_budget)
            for existing_member in founders
        )
        admission, profile = Admission(member, *median_low(prices)), request.profile.to_bytes()
        return self._sign_and_submit(
            f"admit {name} ({request.address}) with {request.profile.samples} samples",
            create_admission_statement(admission, profile),
            proposal_path,
            lambda signed: self._federation.admit(self._key, admission, signed, profile),
        )

    def find_member(self, name: str) -> Address | None:
        """Return the address of the only member called `name`, or None.

        The contract does not keep names unique; `admit_member` does.
        """
        matches = [
            address
            for address, member in self.contract_state.admitted.items()
            if member.name == name
        ]
        return matches[0] if len(matches) == 1 else None

    def remove_member(self, member: Address, proposal_path: Path) -> SignatureCount:
        """Sign the removal of `member` in `proposal_path`, and submit it at a majority."""
        if member not in self.contract_state.admitted:
            raise BadInput(f"0x{member.hex()} is not a member")
        staked = self.contract_state.electorate.by_address
        if member in staked and len(staked) <= MIN_MEMBERS:
            raise BadInput(f"rounds need {MIN_MEMBERS} members; first admit another")
        return self._sign_and_submit(
            f"remove {self.contract_state.admitted[member].name} (0x{member.hex()})",
            create_removal_statement(member),
            proposal_path,
            lambda signed: self._federation.remove(self._key, member, signed),
        )

    def close_federation(self, proposal_path: Path | None) -> SignatureCount:
        """Close the federation, or sign for that in `proposal_path` while rounds remain.

        After the last round or a stall, no signatures are needed.
        """
        try:
            withdrawals.close_federation(self._federation, self._key)
            return SignatureCount(CLOSING_MOTION, 0, 0)
        except ContractRevertError as error:
            if error.name != "TooEarly":
                raise
        if proposal_path is None:
            raise BadInput("rounds remain, so closing takes a majority; give a --petition file")
        return self._sign_and_submit(
            CLOSING_MOTION,
            create_closing_statement(),
            proposal_path,
            lambda signed: withdrawals.close_federation(self._federation, self._key, signed),
        )

    def _sign_and_submit(
        self,
        motion: str,
        statement: Statement,
        file: Path,
        send: Callable[[Sequence[Signature]], object],
    ) -> SignatureCount:
        contract_state, domain = self.contract_state, self._federation_file.domain
        if contract_state.closed or contract_state.pending_founders:
            raise BadInput(
                "the federation " + ("has closed" if contract_state.closed else "awaits founders")
            )
        if self._key.address not in contract_state.electorate.by_address:
            raise BadInput("only a member who has staked can sign")
        if len(contract_state.electorate.members) < MIN_GOVERNORS:
            raise BadInput("a last member decides nothing; close once a block is a week overdue")
        proposal = read_versioned(file, MultisigProposal, FORMAT) if file.exists() else None
        if proposal and proposal.contract != to_hex(domain.contract):
            raise BadInput(f"{file} is a petition of another federation")
        if proposal and proposal.motion != motion:
            raise BadInput(f"{file} is a petition to {proposal.motion[:200]!r}, not {motion!r}")
        collected = [*(proposal.signatures if proposal else ()), self._key.sign(domain, statement)]
        try:
            by_signer = {
                recover_signer(domain, statement, signature): signature for signature in collected
            }
        except WrongSignature as error:
            raise BadInput(f"{file} is damaged: {error.detail}") from error
        voters = sorted(by_signer.keys() & contract_state.electorate.by_address.keys())
        signatures = [by_signer[voter] for voter in voters]
        if not file.parent.is_dir():
            raise BadInput(f"there is no folder {file.parent} for the petition")
        write_versioned(file, MultisigProposal(FORMAT, to_hex(domain.contract), motion, signatures))
        count = SignatureCount(
            motion, len(signatures), len(contract_state.electorate.members) // 2 + 1
        )
        if count.has_majority:
            send(signatures)
        return count
