"""A federation's parameters and a block's claims, field for field as in contracts/Terms.sol."""

from enum import IntEnum

from msgspec import Struct

from bladenet.primitives.types import Address

PPM = 10**6
MIN_MEMBERS = 3  # To found a federation, and to make a block final.
MIN_GOVERNORS = 2  # To admit, remove or close, so that one exit of three locks no funds.
MAX_ACCOUNTS = 1024  # Ever admitted. A block of as many claims is priced within 15 million gas.
MAX_ROUNDS = 2**20
MAX_RATES = 2**80  # For the sum of all posted fees and rates.
MAX_AMOUNT = 2**88 - 1  # For a stake, a posted amount, and the sum of all deposits.
MAX_POSTED_AT_ONCE = 512  # Payees. With more, their accounts are written in a second transaction.


class PayoutRule(IntEnum):
    """The rule by which the contract prices an update."""

    FLI = 0
    CROWD = 1
    COMPUTE = 2


class WorkKind(IntEnum):
    """The kind of work that a claim is for."""

    NONE = 0
    UPDATE = 1
    BALLOT = 2
    PROPOSAL = 3


class FederationParameters(Struct, frozen=True, omit_defaults=True):
    """The immutable parameters of a contract. Amounts are in wei."""

    rounds: int
    round_seconds: int
    min_interval_seconds: int
    stall_seconds: int
    unbond_seconds: int
    min_stake: int
    round_cap: int
    worker_fee: int
    validator_fee: int
    miner_fee: int
    rule: PayoutRule
    capped: bool
    omega: int
    pool: int
    accuracy_rate: int
    freshness_rate: int
    min_work_ms: int
    max_work_ms: int
    posted_at_once: int = MAX_POSTED_AT_ONCE

    def calculate_attempt_seconds(self, attempt: int) -> int:
        """Return the duration of `attempt`, which grows by `round_seconds` with each retry."""
        return (attempt + 1) * self.round_seconds

    def is_valid(self) -> bool:
        """Return whether the contract's constructor accepts these parameters."""
        fees = self.worker_fee + self.validator_fee + self.miner_fee
        return (
            0 < self.rounds <= MAX_ROUNDS
            and self.posted_at_once <= MAX_POSTED_AT_ONCE
            and fees + self.pool + self.accuracy_rate + self.freshness_rate <= MAX_RATES
            and max(self.min_stake, self.round_cap, self.omega) <= MAX_AMOUNT
            and min(self.min_work_ms, self.min_stake, self.round_seconds) > 0
            and self.stall_seconds > self.min_interval_seconds + self.round_seconds
        )


class Admission(Struct, frozen=True):
    """A member and, under `PayoutRule.COMPUTE`, its price and its budget per update."""

    member: Address
    price_per_second: int = 0
    turn_budget: int = 0


# Bits per field, from the top of the word down.
_CLAIM_BITS = (160, 4, 20, 20, 20, 32)


class Claim(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """One payee's endorsed measurements for a block."""

    payee: Address
    work: int = WorkKind.NONE
    share_ppm: int = 0
    accuracy_ppm: int = 0
    freshness_ppm: int = 0
    elapsed_ms: int = 0

    def to_word(self) -> int:
        """Return the claim packed into one 256-bit word."""
        fields = (self.work, self.share_ppm, self.accuracy_ppm, self.freshness_ppm, self.elapsed_ms)
        word = int.from_bytes(self.payee)
        for value, bits in zip(fields, _CLAIM_BITS[1:], strict=True):
            word = word << bits | value % (1 << bits)
        return word

    @staticmethod
    def from_word(word: int) -> Claim:
        """Return the claim that is packed in the 256-bit `word`."""
        fields = []
        for bits in reversed(_CLAIM_BITS[1:]):
            word, value = divmod(word, 1 << bits)
            fields.append(value)
        return Claim(word.to_bytes(20), *reversed(fields))
