import math

import pytest

from bladenet.consensus.messages import Ballot, Body, Message, Update, Verdict, Vote
from bladenet.consensus.role_assignment import RoleAssignment
from bladenet.consensus.voting import Score, UpdateStatus, calculate_verdict, tally_votes
from tests.support.federation import ToyFederation

RULES = ToyFederation().genesis.rules
WORKER, TENSORS = b"w" * 20, b"t" * 32


def tally_one_update(committee_size, verdicts, gain=0, tensors=TENSORS, skip_aggregation=False):
    validators = tuple(bytes([i]) * 20 for i in range(committee_size))
    update = Message(WORKER, 1, 0, Update(TENSORS, b"", b"", 0), b"")
    ballots = tuple(
        Message(validator, 1, 0, Ballot((Vote(WORKER, tensors, verdict, gain, 0, 0),)), b"")
        for validator, verdict in zip(validators, verdicts, strict=False)
    )
    assignment = RoleAssignment(1, 0, {WORKER: validators}, validators, (), 1)
    return tally_votes(
        assignment,
        Body((update,), ballots, skip_aggregation, b""),
        lambda _, votes: votes[0].gain >= 0,
    )[0]


@pytest.mark.parametrize(
    ("drawn", "yes", "no", "accepted", "struck"),
    [
        (3, 2, 1, True, False),
        (3, 1, 2, False, True),
        (3, 1, 1, False, False),
        (3, 1, 0, False, False),
        (4, 2, 2, False, False),
        (5, 3, 0, True, False),
    ],
)
def test_tally_matches_reference_acceptance_and_strikes(drawn, yes, no, accepted, struck):
    decision = tally_one_update(drawn, [Verdict.YES] * yes + [Verdict.RAISES_LOSS] * no)
    assert (decision.fate is UpdateStatus.AGGREGATED, decision.struck) == (accepted, struck)


def test_a_yes_for_other_tensors_does_not_count():
    assert tally_one_update(3, [Verdict.YES] * 3, tensors=b"x" * 32).fate is UpdateStatus.REJECTED


def test_a_harmful_update_is_pruned_without_a_strike():
    pruned = tally_one_update(3, [Verdict.YES] * 3, gain=-1)
    assert (pruned.fate, pruned.struck) == (UpdateStatus.PRUNED, False)


def test_block_with_skip_aggregation_holds_accepted_updates():
    assert tally_one_update(3, [Verdict.YES] * 3, skip_aggregation=True).fate is UpdateStatus.HELD


@pytest.mark.parametrize(
    ("after", "verdict"),
    [
        (Score(0.76, 0.79), Verdict.YES),
        (Score(0.74, 0.3), Verdict.LOWERS_QUALITY),
        (Score(0.95, 0.81), Verdict.RAISES_LOSS),
        (Score(0.95, math.nan), Verdict.NON_FINITE),
        (Score(math.nan, 0.1), Verdict.NON_FINITE),
    ],
)
def test_verdict_uses_absolute_quality_and_loss_thresholds(after, verdict):
    assert (
        calculate_verdict(Score(0.9, 0.3), after, RULES.threshold_ppm, RULES.loss_margin) == verdict
    )
