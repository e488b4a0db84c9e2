import pytest

from bladenet.chain.versions import FEDERATION
from bladenet.incentives.parameters import PayoutRule
from scripts.support.gas import CAPS_PERCENT, measure_gas_by_call
from tests.chain.chains import get_shared_chain_url
from tests.support.size import FULL_SIZE


@pytest.mark.parametrize("cap", CAPS_PERCENT)
@pytest.mark.parametrize("rule", PayoutRule)
def test_finalise_with_ten_members_stays_within_its_gas_budget(rule, cap):
    assert max(measure_gas_by_call(get_shared_chain_url(), 10, rule, cap)["finalise"]) <= 400_000


@pytest.mark.parametrize("cap", ["short", "scarce"])
@pytest.mark.parametrize("rule", PayoutRule if FULL_SIZE else [PayoutRule.COMPUTE])
def test_finalise_with_a_hundred_members_stays_within_its_gas_budget(rule, cap):
    assert max(measure_gas_by_call(get_shared_chain_url(), 100, rule, cap)["finalise"]) <= 2_000_000


def test_the_code_fits_the_size_limit():
    assert len(FEDERATION.runtime) <= 24_576
