"""The initial configuration of a federation. Its digest is the first head on the contract."""

from functools import cached_property
from typing import Literal

import msgspec
from eth_hash.auto import keccak
from msgspec import UNSET, Struct, UnsetType

from bladenet.consensus.membership import Epoch, Member, MemberSet, RoleCounts
from bladenet.incentives.parameters import FederationParameters
from bladenet.primitives.types import Address, Digest

ContributionMeasure = Literal[
    "influence", "size", "variety", "blend", "standalone", "dynamic", "gant"
]


class ConsensusRules(Struct, frozen=True):
    """The consensus parameters. Losses and gains are in millionths.

    If `seats` is None, the role counts are sampled in each round.
    """

    seats: RoleCounts | None
    committee: int
    consensus: Literal["pos", "pow"]
    difficulty: int
    defence: str
    threshold_ppm: int
    loss_margin: int
    veto_margin: int
    prune_below: int
    proving_gain: int
    max_update_length: float
    max_cosine: float
    measure: ContributionMeasure
    full_reward_gain: int
    published_portions: bool = False


class Genesis(Struct, frozen=True, dict=True, cache_hash=True):
    """The seed, initial model, founders and parameters that the founders agree on."""

    seed: Digest
    model: Digest
    members: tuple[Member, ...]  # In address order.
    rules: ConsensusRules
    terms: FederationParameters
    settings: Digest | None = None  # Of those that nodes on separate hosts must share.
    parties: tuple[Member, ...] = ()  # As in `MemberSet`.
    entries: Digest | None = None  # Of the commitments and samples that GANT will score by.
    # UNSET is not encoded, so the digest of a genesis from before these fields is unchanged.
    run_settings: Digest | UnsetType = UNSET  # Of the settings in a run's run.json.
    signed_cards: bool | UnsetType = UNSET  # Whether audits reject an unsigned model card.

    @cached_property
    def digest(self) -> Digest:
        """The Keccak hash of the JSON encoding."""
        # JSON, because MessagePack integers are too narrow for amounts of wei.
        return keccak(msgspec.json.encode(self))

    @cached_property
    def member_set(self) -> MemberSet:
        """The founding members and clients."""
        return MemberSet(self.members, self.rules.seats, self.parties)

    @property
    def by_address(self) -> dict[Address, Member]:
        """All founders, members and clients alike."""
        return self.member_set.peers_by_address

    @cached_property
    def epoch(self) -> Epoch:
        """The founders' epoch, by which contributions are paid whoever joins or leaves later."""
        return self.member_set.epoch
