from msgspec.structs import replace

from bladenet.incentives.earnings import EarningsTracker
from bladenet.incentives.parameters import PPM, Admission, Claim, WorkKind
from bladenet.incentives.prices import PriceList
from scripts.support.federations import TERMS

A = bytes([1]) * 20


def make_tracker(pool=100):
    terms = replace(TERMS, worker_fee=40, validator_fee=30, miner_fee=20, pool=pool)
    return EarningsTracker(PriceList(terms, [Admission(A)]))


def test_credits_pay_the_oldest_claims_first():
    tracker = make_tracker()
    assert tracker.record_block([Claim(A, WorkKind.UPDATE)], {A: 10}) == {A: {WorkKind.UPDATE: 10}}
    assert tracker.record_block([Claim(A, WorkKind.BALLOT)], {}) == {}
    assert tracker.record_block([Claim(A, WorkKind.PROPOSAL)], {A: 35}) == {
        A: {WorkKind.UPDATE: 30, WorkKind.BALLOT: 5}
    }
    assert tracker.record_block((), {A: 45}) == {A: {WorkKind.BALLOT: 25, WorkKind.PROPOSAL: 20}}
    assert tracker.earned[A] == {WorkKind.UPDATE: 40, WorkKind.BALLOT: 30, WorkKind.PROPOSAL: 20}


def test_a_share_of_the_pool_is_pay_for_updates_in_any_role():
    split = make_tracker().record_block([Claim(A, WorkKind.BALLOT, share_ppm=PPM // 2)], {A: 80})
    assert split == {A: {WorkKind.UPDATE: 50, WorkKind.BALLOT: 30}}


def test_pay_beyond_all_claims_follows_the_latest_claim_to_the_wei():
    split = make_tracker().record_block([Claim(A, WorkKind.BALLOT, share_ppm=PPM // 2)], {A: 161})
    assert split == {A: {WorkKind.UPDATE: 100, WorkKind.BALLOT: 61}}


def test_credit_for_a_share_of_an_empty_pool_counts_as_update_pay():
    assert make_tracker(pool=0).record_block([Claim(A, share_ppm=PPM)], {A: 7}) == {
        A: {WorkKind.UPDATE: 7}
    }
