import decimal
import json
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bladenet.incentives import contribution
from bladenet.incentives.parameters import PPM

VECTORS = json.loads(
    Path(__file__).with_name("contribution_vectors.json").read_text(), parse_float=Fraction
)

deterministic = settings(derandomize=True, deadline=None, max_examples=60)
scores = st.lists(st.integers(0, PPM), min_size=1, max_size=40).filter(any)


def assert_close(shares, expected, tolerance=1e-9):
    assert all(isinstance(share, Fraction) for share in shares)
    assert list(map(float, shares)) == pytest.approx(list(map(float, expected)), abs=tolerance)


def iter_default_shares(rounds):
    running = [None] * len(rounds[0])
    for round_scores in rounds:
        running = [
            contribution.smooth_score(*pair) for pair in zip(running, round_scores, strict=True)
        ]
        yield contribution.calculate_dynamic_shares(running)


def iter_published_shares(rounds, steepness):
    """Yield the shares of the paper's rule, which feeds the previous ones back through sinh."""
    shares = None
    for round_scores in rounds:
        current = contribution.calculate_proportional_shares(round_scores)
        smoothed = map(contribution.smooth_score, shares or current, current, strict=True)
        shares = contribution.calculate_proportional_shares(
            [contribution._compute_sinh(steepness * share) for share in smoothed]
        )
        yield shares


@pytest.mark.parametrize(
    ("measure", "key"), [("size", "samples"), ("variety", "classes"), ("standalone", "scores")]
)
def test_proportional_shares_match_reference_vectors(measure, key):
    assert_close(
        contribution.calculate_proportional_shares(VECTORS[measure][key]),
        VECTORS[measure]["expected"],
    )


def test_blended_shares_match_reference_vectors():
    case = VECTORS["blend"]
    assert_close(
        contribution.calculate_blended_shares(case["samples"], case["classes"]), case["expected"]
    )
    by_size_alone = contribution.calculate_blended_shares(
        case["samples"], case["classes"], Fraction(1)
    )
    assert_close(by_size_alone, VECTORS["size"]["expected"])


def calculate_influence_shares(with_all, leave_one_out_values):
    return contribution.calculate_proportional_shares(
        [with_all - without for without in leave_one_out_values]
    )


@pytest.mark.parametrize("case", VECTORS["influence"])
def test_influence_shares_match_reference_vectors(case):
    assert_close(
        calculate_influence_shares(case["value_all"], case["value_without"]), case["expected"]
    )


def test_dynamic_shares_match_reference_vectors_in_each_round():
    case = VECTORS["dynamic"]
    rounds = case["scores_per_round"]
    histories = {
        "default": iter_default_shares(rounds),
        "published": iter_published_shares(rounds, case["published_alpha"]),
    }
    for variant, history in histories.items():
        for shares, expected in zip(history, case["expected_per_round"][variant], strict=True):
            assert_close(shares, expected)


@pytest.mark.parametrize("case", VECTORS["dynamic_runaway"])
def test_only_the_published_dynamic_rule_diverges(case):
    rounds = [case["score_every_round"]] * case["rounds"]
    *_, default = iter_default_shares(rounds)
    *_, published = iter_published_shares(rounds, case["published_alpha"])
    linear = contribution.calculate_proportional_shares(rounds[0])
    expected = case["expected_first_party_share"]
    assert_close(
        [linear[0], published[0], default[0]],
        [expected["linear"], expected["published"], expected["default"]],
    )


def test_shares_reproduce_zhong_and_liu_tables_6_and_7():
    six, seven = VECTORS["zhong_liu_table_6"], VECTORS["zhong_liu_table_7"]
    for table, shares in [
        (six, contribution.calculate_proportional_shares(six["standalone_map"])),
        (seven, calculate_influence_shares(seven["map_all"], seven["map_without"])),
    ]:
        assert_close(shares, table["recomputed"])
        assert_close(shares, table["printed"], float(table["tolerance"]))


@pytest.mark.parametrize("values", [[], [0, 0, 0], [-3, 0]])
def test_no_contribution_earns_no_share(values):
    zeros = [0] * len(values)
    assert contribution.calculate_proportional_shares(values) == zeros
    assert contribution.calculate_dynamic_shares(values) == zeros


def test_shares_do_not_depend_on_the_callers_decimal_context():
    before = contribution.calculate_dynamic_shares([81, 80, 3])
    with decimal.localcontext(prec=3, rounding=decimal.ROUND_UP):
        assert contribution.calculate_dynamic_shares([81, 80, 3]) == before


@deterministic
@given(scores)
def test_dynamic_shares_add_up_exactly_and_keep_the_ranking(values):
    shares = contribution.calculate_dynamic_shares(values)
    assert sum(shares) == 1
    assert PPM - len(values) < sum(map(contribution.to_ppm, shares)) <= PPM
    indices = range(len(values))
    assert sorted(indices, key=shares.__getitem__) == sorted(indices, key=values.__getitem__)


@deterministic
@given(scores, st.integers(2, 10**9))
def test_dynamic_shares_are_invariant_to_order_and_scale_of_scores(values, scale):
    mirrored = contribution.calculate_dynamic_shares([scale * value for value in reversed(values)])
    assert mirrored[::-1] == contribution.calculate_dynamic_shares(values)
