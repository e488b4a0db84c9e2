"""A run's GANT scores, endorsed by its members. The file has no images, so it can be shared."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from eth_hash.auto import keccak
from msgspec import Meta, Struct

from bladenet.consensus.checks import check_majority
from bladenet.consensus.genesis import Genesis
from bladenet.consensus.header import Header
from bladenet.consensus.membership import Member, MemberSet
from bladenet.consensus.messages import Message, Update
from bladenet.errors import BadInput
from bladenet.incentives.parameters import PPM, Admission
from bladenet.primitives.protocol_errors import ProtocolError
from bladenet.primitives.signing import Domain, SigningKey
from bladenet.primitives.types import Address, Digest, Signature
from bladenet.storage.files import VersionedDocument, read_versioned, write_versioned

FORMAT_VERSION = 1
GANT_DIRECTORY = "gant"
SCORES_FILE = "scores.json"
EARLIER_SCORES_FILE = "earlier_scores.json"  # A copy of those that a run is paid by.
SUMMARY_KEYS = {"gant": SCORES_FILE, "gant_earlier": EARLIER_SCORES_FILE}
MIN_IMAGES_PER_CLASS = 10  # With fewer, a class's recall is mostly noise.


class MemberScore(Struct, frozen=True):
    """One member's result. `flaw` says why its committed model could not be scored."""

    address: Address
    name: str
    data: Digest | None  # None if it has no data, and so entered no model.
    reveal: Message[Update] | None
    flaw: str | None
    score_ppm: Annotated[int, Meta(ge=0, le=PPM)]
    flagged: bool


class Scoresheet(Struct, frozen=True):
    """Every member's score, with the inputs that reproduce them.

    `head` and `model` are those of the last block. `platform` is all that affects rounding.
    """

    domain: Domain
    head: Digest
    model: Digest
    random_state: int
    platform: dict[str, str]
    samples: int
    test_set: Digest
    test_images: dict[str, int]  # By class.
    marks: tuple[MemberScore, ...]

    def to_header(self) -> Header:
        """Return the header that members endorse. Its height is 0, so the contract rejects it."""
        return Header(0, 0, self.head, keccak(msgspec.json.encode(self)), self.model, ())

    def sign_with(self, keys: Sequence[SigningKey]) -> EndorsedScoresheet:
        """Return this scoresheet with an endorsement from each of `keys`."""
        statement = self.to_header().to_endorsement_statement()
        signers = sorted(keys, key=lambda key: key.address)
        return EndorsedScoresheet(
            FORMAT_VERSION, self, tuple(key.sign(self.domain, statement) for key in signers)
        )

    def find_member_scores(self, address: Address, name: str) -> list[MemberScore]:
        """Return the scores that match `address` or `name`; an owner has a key per federation."""
        return [m for m in self.marks if m.data and (m.address == address or m.name == name)]

    def build_summary(self) -> dict[str, Any]:
        """Return the scores in the form of summary.json."""
        total = sum(member_score.score_ppm for member_score in self.marks) or 1
        return {
            "head": f"0x{self.head.hex()}",
            "samples": self.samples,
            "test_images": self.test_images,
            "scarce_classes": [
                name for name, n in self.test_images.items() if n < MIN_IMAGES_PER_CLASS
            ],
            "members": [
                {
                    "name": member_score.name,
                    "score": member_score.score_ppm / PPM,
                    "share": member_score.score_ppm / total,
                    "flagged": member_score.flagged,
                    "flaw": member_score.flaw,
                }
                for member_score in self.marks
            ],
        }


class EndorsedScoresheet(VersionedDocument):
    """A scoresheet with its members' signatures."""

    sheet: Scoresheet
    endorsements: tuple[Signature, ...]

    def write(self, path: Path) -> None:
        """Write this to `path`, creating its directory."""
        path.parent.mkdir(exist_ok=True)
        write_versioned(path, self)


def read_scores(path: Path) -> EndorsedScoresheet:
    """Read the scores file `path`, or that of the run directory `path`; verify its majority."""
    file = path / GANT_DIRECTORY / SCORES_FILE if path.is_dir() else path
    if not file.is_file():
        raise BadInput(
            f"{path} holds no GANT scores; give a run that finished with gant.score = true, "
            f"or its {GANT_DIRECTORY}/{SCORES_FILE}"
        )
    endorsed = read_versioned(file, EndorsedScoresheet, FORMAT_VERSION)
    sheet = endorsed.sheet
    members = tuple(
        Member(Admission(member_score.address), member_score.name, 0, 0, 0)
        for member_score in sheet.marks
    )
    try:
        check_majority(
            MemberSet(members, None), sheet.domain, sheet.to_header(), endorsed.endorsements
        )
    except ProtocolError as error:
        raise BadInput(f"{file} has been changed since its members endorsed it") from error
    return endorsed


def summarize_gant_scores(run_path: Path, genesis: Genesis) -> dict[str, Any]:
    """Return the GANT entries of summary.json for the run in `run_path`."""
    is_present = {
        SCORES_FILE: genesis.entries,
        EARLIER_SCORES_FILE: genesis.rules.measure == "gant",
    }
    return {
        key: read_scores(run_path / GANT_DIRECTORY / file).sheet.build_summary()
        for key, file in SUMMARY_KEYS.items()
        if is_present[file]
    }
