"""The ledger's record of each member's rounds as a worker."""

from collections import defaultdict
from fractions import Fraction
from statistics import median_high, median_low

from msgspec import Struct
from msgspec.structs import replace

from bladenet.consensus.genesis import ConsensusRules, Genesis
from bladenet.consensus.membership import MemberSet
from bladenet.consensus.voting import UpdateDecision, UpdateStatus
from bladenet.incentives import contribution
from bladenet.primitives.types import Address

SUSPENSION_STRIKES = 3
SUSPENSION_EPOCHS = 2
# Below an influence of this many full rewards, the pay per update falls quadratically.
FULL_VESTING_REWARDS = 10
MAX_LOSS_IN_TOLERANCES = 2  # Per update. Bounds the effect of one poor or misreported epoch.


class EpochWork(Struct, frozen=True):
    """A worker's counts and gains since contributions were last paid."""

    assigned: int = 0
    aggregated: int = 0
    original: int = 0  # Accepted updates that are not copies.
    scored: int = 0
    gains: tuple[tuple[Address, int], ...] = ()  # With the validator who measured each.

    def calculate_influence(self, rules: ConsensusRules) -> int:
        """Return the median over validators of their mean gains, times the scored update count.

        The median keeps any one committee from deciding the result. A tie favours the worker.
        """
        gains_by_validator = defaultdict(list)
        for validator, gain in self.gains:
            gains_by_validator[validator].append(gain)
        median_gain = median_high(
            [sum(gains) // len(gains) for gains in gains_by_validator.values()] or [0]
        )
        if rules.prune_below <= median_gain < 0:  # Typical of honest updates after convergence.
            return 0
        return self.scored * max(median_gain, MAX_LOSS_IN_TOLERANCES * rules.prune_below)


class WorkerReputation(Struct, frozen=True):
    """A worker's strikes, suspension and accumulated influence.

    Influence is a decrease in loss, in millionths. `rewarded` is the part that has been claimed.
    """

    strikes: int = 0
    accusers: frozenset[Address] = frozenset()
    suspended_through: int = 0
    data: bytes = b""
    newest_data_round: int = 0
    smoothed_quality_ppm: int | None = None
    earlier_influence: int = 0
    rewarded: int = 0
    work: EpochWork = EpochWork()
    has_aggregated_update: bool = False  # In any block so far.

    def calculate_influence(self, rules: ConsensusRules) -> int:
        """Return the influence of all epochs, the current one included."""
        return self.earlier_influence + self.work.calculate_influence(rules)

    def calculate_payable_influence(self, rules: ConsensusRules) -> int:
        """Return the influence to pay now: at most `full_reward_gain` per original update.

        The rest is deferred. Most influence comes early, when the model is untrained; paying it at
        once would reward a lucky role assignment and leave no incentive to stay. A small influence
        is the least certain, and vests slowly: a worker who helps a little and then harms loses
        most of it unpaid.
        """
        influence = max(self.calculate_influence(rules), 0)
        full_reward = rules.full_reward_gain
        per_update = min(full_reward, influence**2 // (FULL_VESTING_REWARDS**2 * full_reward))
        return min(max(influence - self.rewarded, 0), self.work.original * per_update)

    def close_epoch(self, rules: ConsensusRules) -> WorkerReputation:
        """Return the reputation with the payable influence marked as rewarded and `work` reset."""
        rewarded = self.rewarded + self.calculate_payable_influence(rules)
        influence = self.calculate_influence(rules)
        return replace(self, earlier_influence=influence, rewarded=rewarded, work=EpochWork())

    def apply_decision(
        self, genesis: Genesis, member_set: MemberSet, height: int, decision: UpdateDecision
    ) -> WorkerReputation:
        """Return the reputation after `decision`, from the block at `height`."""
        reputation = self._update_strikes(genesis, member_set, height, decision)
        update = decision.update
        if update and update.data != self.data:  # The same data cannot have become fresher.
            reputation = replace(
                reputation,
                data=update.data,
                newest_data_round=min(update.newest_data_round, height),
            )
        return (
            reputation
            if decision.fate is UpdateStatus.HELD
            else reputation._record_scores(decision)
        )

    def _update_strikes(
        self, genesis: Genesis, member_set: MemberSet, height: int, decision: UpdateDecision
    ) -> WorkerReputation:
        if decision.fate is not UpdateStatus.REJECTED:
            return replace(self, strikes=0, accusers=frozenset())
        if not decision.struck:
            return self
        strikes, accusers = self.strikes + 1, self.accusers | decision.objectors
        # A minority can capture a committee, but it can never be a majority of all members.
        if strikes < SUSPENSION_STRIKES or not member_set.is_majority(len(accusers)):
            return replace(self, strikes=strikes, accusers=accusers)
        last_suspended_height = height + SUSPENSION_EPOCHS * genesis.epoch.rounds
        return replace(
            self, strikes=0, accusers=frozenset(), suspended_through=last_suspended_height
        )

    def _record_scores(self, decision: UpdateDecision) -> WorkerReputation:
        gains = (
            (validator, min(vote.gain, 0) if vote.copied else vote.gain)
            for validator, vote in decision.votes.items()
        )
        work = EpochWork(
            self.work.assigned + 1,
            self.work.aggregated + (decision.fate is UpdateStatus.AGGREGATED),
            self.work.original
            + (decision.fate is not UpdateStatus.REJECTED and not decision.copied),
            self.work.scored + bool(decision.votes),
            (*self.work.gains, *gains),
        )
        smoothed = self.smoothed_quality_ppm
        if decision.votes:
            quality = Fraction(median_low(vote.quality_ppm for vote in decision.votes.values()))
            previous = None if smoothed is None else Fraction(smoothed)
            smoothed = int(contribution.smooth_score(previous, quality))
        has_aggregated_update = (
            self.has_aggregated_update or decision.fate is UpdateStatus.AGGREGATED
        )
        return replace(
            self,
            work=work,
            smoothed_quality_ppm=smoothed,
            has_aggregated_update=has_aggregated_update,
        )
