import numpy as np
import pytest
from msgspec.structs import replace

from bladenet.consensus.messages import Verdict, Vote
from bladenet.consensus.reputation import EpochWork, WorkerReputation
from bladenet.consensus.strategy import EMPTY_STRATEGY_STATE, WeightedUpdate
from bladenet.primitives.tensors import Tensors
from bladenet.strategies.default import DefaultStrategy
from tests.support.federation import ToyFederation
from tests.support.toy import ToyTask

GENESIS = ToyFederation(
    ToyTask([100] * 9 + [10**4]), full_reward_gain=0.003, proving_gain=0.003
).genesis
RULES = GENESIS.rules


def should_keep_update(influence, gain):
    vote = Vote(b"", b"", Verdict.YES, gain, 0, 0)
    return DefaultStrategy().should_keep_update(
        GENESIS, WorkerReputation(earlier_influence=influence), [vote]
    )


def test_slightly_negative_gain_is_kept_only_above_proving_gain_influence():
    assert should_keep_update(3000, -5000)
    assert not should_keep_update(3000, -5001)
    assert should_keep_update(2999, 3000)
    assert not should_keep_update(2999, 2999)


def calculate_weights(height, samples, worker_count=5):
    """Return the aggregation weight of the update of each member with a count in `samples`."""
    members = iter(sorted(GENESIS.members, key=lambda member: member.samples))
    selected = [next(member for member in members if member.samples == n) for n in samples]
    units = np.eye(len(selected))
    updates = [
        WeightedUpdate(m, GENESIS.member_set.capped_sample_counts[m.address], Tensors({"w": u}), ())
        for m, u in zip(selected, units, strict=True)
    ]
    zero = Tensors({"w": np.zeros(len(selected))})
    model, _ = DefaultStrategy().aggregate(
        GENESIS, height, worker_count, zero, updates, EMPTY_STRATEGY_STATE
    )
    return model["w"].tolist()


def test_weights_follow_capped_samples_up_to_twice_the_uniform_weight():
    assert calculate_weights(9, [100, 100, 100, 100, 10**4]) == pytest.approx([1 / 6] * 4 + [1 / 3])
    assert calculate_weights(9, [100]) == [0.4]


def test_steps_are_damped_until_the_first_epoch_ends():
    assert [calculate_weights(height, [100] * 5)[0] for height in (1, 4, 5)] == [0.025, 0.025, 0.2]


def test_weight_cap_falls_over_the_last_rounds_with_few_workers():
    last_six = range(GENESIS.terms.rounds - 5, GENESIS.terms.rounds + 1)
    alone = [calculate_weights(height, [100])[0] for height in last_six]
    assert alone == pytest.approx([0.4, 0.4, 0.32, 0.24, 0.16, 0.08])
    assert {calculate_weights(height, [100], worker_count=50)[0] for height in last_six} == {0.04}


def make_epoch_work(gains, update_count=2):
    return EpochWork(
        update_count,
        update_count,
        update_count,
        update_count,
        tuple((bytes([i]), g) for i, g in enumerate(gains)),
    )


def test_early_influence_pays_one_reward_per_update_until_exhausted():
    reputation, paid = WorkerReputation(work=make_epoch_work([16_000, 16_000, 10**7])), []
    for _ in range(7):
        paid.append(reputation.calculate_payable_influence(RULES))
        reputation = replace(reputation.close_epoch(RULES), work=make_epoch_work([-100, -100, 0]))
    assert paid == [6000, 6000, 6000, 6000, 6000, 2000, 0]


def test_half_the_full_vesting_influence_vests_at_a_quarter_of_the_rate():
    rates = [
        WorkerReputation(work=make_epoch_work([gain], update_count=1)).calculate_payable_influence(
            RULES
        )
        for gain in (30_000, 15_000, 0)
    ]
    assert rates == [3000, 750, 0]


def test_negative_gain_reduces_influence_by_a_bounded_amount_per_epoch():
    assert make_epoch_work([-6000]).calculate_influence(RULES) == -12_000
    assert make_epoch_work([-(10**7)]).calculate_influence(RULES) == -20_000
    assert (
        WorkerReputation(
            earlier_influence=-20_000, work=make_epoch_work([9000])
        ).calculate_payable_influence(RULES)
        == 0
    )
