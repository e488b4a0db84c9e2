from collections import Counter

import pytest

from bladenet.consensus.voting import UpdateStatus
from bladenet.incentives.parameters import PPM, WorkKind
from bladenet.roles.peer import RoleHandlers
from tests.support.federation import (
    ToyFederation,
    assign_handlers,
    do_nothing,
    make_biased_validator,
    make_scaling_worker,
)
from tests.support.toy import ToyTask

ROWS = (100, 200, 300, 150, 250, 200, 200, 200, 200, 200)


def sum_shares(federation):
    """Return each peer's `share_ppm` summed over all blocks, in participant order."""
    total = Counter()
    for block in federation.blocks:
        assert sum(claim.share_ppm for claim in block.header.claims) <= PPM
        total.update({claim.payee: claim.share_ppm for claim in block.header.claims})
    return [total[address] for address in federation.addresses]


def run_federation(rounds=5, task=None, **options):
    federation = ToyFederation(task or ToyTask(ROWS), rounds=rounds, **options)
    federation.run_rounds(rounds)
    return federation


def test_contributions_are_paid_at_the_end_of_an_epoch_and_of_the_run():
    federation = run_federation(rounds=7)
    paying = [
        b.header.height for b in federation.blocks if any(c.share_ppm for c in b.header.claims)
    ]
    assert paying == [5, 7]


def test_fees_are_claimed_only_for_work_included_in_the_block():
    federation = ToyFederation(
        handlers_for=assign_handlers({0, 1}, RoleHandlers(make_scaling_worker(-30), do_nothing))
    )
    for _ in range(5):
        assignment = federation.ledger.get_assignment(0)
        block = federation.run_rounds().final.block
        hostile = set(federation.addresses[:2])
        expected = dict.fromkeys(set(assignment.validators) - hostile, WorkKind.BALLOT)
        expected |= {
            r.worker: WorkKind.UPDATE
            for r in federation.ledger.decisions
            if r.fate is UpdateStatus.AGGREGATED
        }
        assert not hostile & expected.keys()
        expected[assignment.miners[0]] = WorkKind.PROPOSAL
        assert {claim.payee: claim.work for claim in block.header.claims if claim.work} == expected


def test_size_measure_pays_by_sample_count_and_prorates_a_short_epoch():
    assert sum_shares(run_federation(contribution="size")) == [
        PPM * rows // sum(ROWS) for rows in ROWS
    ]
    assert sum(sum_shares(run_federation(rounds=4, contribution="size"))) == pytest.approx(
        0.8 * PPM, abs=10
    )


def test_variety_and_blend_shares_follow_class_counts():
    task = ToyTask(ROWS)
    task.participants[0] = type(task.participants[0])("p0", ROWS[0], 7)
    assert sum_shares(run_federation(task=task, contribution="variety"))[:2] == [280_000, 80_000]
    assert sum_shares(run_federation(task=task, contribution="blend"))[:2] == [119_000, 94_000]


@pytest.mark.parametrize("measure", ["influence", "standalone", "dynamic"])
def test_measured_contributions_pay_noisy_labels_least(measure):
    task = ToyTask(ROWS, label_noise={2: 0.45})
    federation = run_federation(
        task=task, contribution=measure, full_reward_gain=0.05, prune_below=-1
    )
    earned = sum_shares(federation)
    assert earned[2] == min(earned) < sorted(earned)[1]


def test_an_update_that_changes_nothing_earns_no_share():
    earned = sum_shares(
        run_federation(handlers_for=assign_handlers({4}, RoleHandlers(make_scaling_worker(0))))
    )
    assert earned[4] == 0
    assert all(earned[:4])


def test_one_validator_cannot_move_anyones_share_beyond_honest_scores():
    honest = sum_shares(run_federation(full_reward_gain=0.2))
    inflated = sum_shares(
        run_federation(
            full_reward_gain=0.2,
            handlers_for=assign_handlers(
                {0}, RoleHandlers(validate=make_biased_validator(gain=10**7))
            ),
        )
    )
    assert max(inflated) < 2 * max(honest) < PPM // 10
