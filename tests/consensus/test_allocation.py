from fractions import Fraction

import numpy as np
import pytest

from bladenet.consensus.aggregation import calculate_update, combine_updates
from bladenet.consensus.allocation import AllocationInput, allocate_step, rebase_update
from bladenet.primitives.tensors import Tensors

STEP = [0.5, -0.9, 0.1, 0.3, -0.05, 0.7, -0.2, 0.02, 0.6, -0.4]
TIED = [0.2, -0.5, 0.5, -0.2, 0.2, 0.0]


def split_into_arrays(values):
    """Two arrays, so that entries must be ranked across the model."""
    return Tensors({"a": np.array(values[:4]).reshape(2, 2), "b": np.array(values[4:])})


def get_allocated_entries(step, allocation_ratio):
    zero = split_into_arrays([0.0] * len(step))
    [model] = allocate_step(
        zero, split_into_arrays(step), (AllocationInput(zero, allocation_ratio),)
    )
    return model.to_vector().tolist()


@pytest.mark.parametrize(
    ("step", "portion", "expected"),
    [
        (STEP, Fraction(188, 227), [0.5, -0.9, 0.1, 0.3, 0, 0.7, -0.2, 0, 0.6, -0.4]),
        (STEP, Fraction(222, 227), [0.5, -0.9, 0.1, 0.3, -0.05, 0.7, -0.2, 0, 0.6, -0.4]),
        (STEP, Fraction(155, 227), [0.5, -0.9, 0, 0.3, 0, 0.7, 0, 0, 0.6, -0.4]),
        (STEP, Fraction(1), STEP),
        (TIED, Fraction(1, 2), [0.2, -0.5, 0.5, 0, 0, 0]),
        (TIED, Fraction(1, 6), [0, -0.5, 0, 0, 0, 0]),
        (TIED, Fraction(0), [0] * 6),
        ([0.0] * 6, Fraction(1), [0] * 6),
    ],
)
def test_client_gets_the_largest_entries_and_ties_go_to_the_lower_index(step, portion, expected):
    assert get_allocated_entries(step, portion) == expected


@pytest.mark.parametrize("seed", range(20))
def test_allocation_matches_a_stable_sort(seed):
    rng = np.random.default_rng(seed)
    step, count = rng.choice([-3.0, -2, -1, 1, 2, 3], 40), rng.integers(41)
    expected, largest = np.zeros(40), np.argsort(-abs(step), kind="stable")[:count]
    expected[largest] = step[largest]
    assert get_allocated_entries(step.tolist(), Fraction(int(count), 40)) == expected.tolist()


def test_allocation_updates_the_client_model_and_ignores_frozen_arrays():
    def make_model(head):
        return Tensors({"frozen": np.ones(100, "f4"), "head": np.array(head, "f4")})

    [client_model] = allocate_step(
        make_model([1, 1]),
        make_model([2, 4]),
        (AllocationInput(make_model([7, 7]), Fraction(1, 2)),),
    )
    assert client_model == make_model([7, 10])


def test_the_whole_step_gives_the_joint_model_bit_for_bit():
    rng = np.random.default_rng(0)
    old, new = (
        Tensors({"w": rng.normal(size=999).astype("f4"), "n": np.array(n), "on": np.array(n > 3)})
        for n in (3, 8)
    )
    assert allocate_step(old, new, (AllocationInput(old, Fraction(1), own_update=new),)) == (new,)


@pytest.mark.parametrize(
    ("portion", "expected"),
    [(Fraction(0), [9] * 6), (Fraction(1, 3), [9, -0.5, 0.5, 9, 9, 9]), (Fraction(1), TIED)],
)
def test_client_keeps_its_own_update_in_unallocated_entries(portion, expected):
    zero = split_into_arrays([0.0] * 6)
    [model] = allocate_step(
        zero,
        split_into_arrays(TIED),
        (AllocationInput(zero, portion, split_into_arrays([9.0] * 6)),),
    )
    assert model.to_vector().tolist() == expected


def test_variances_are_averaged_as_values_and_so_stay_positive():
    joint, client_model, trained = (
        Tensors({"norm.running_var": np.array([v])}) for v in (1.0, 9.0, 3.0)
    )
    update = calculate_update(trained, client_model)
    after = combine_updates(joint, ((0.5, rebase_update(update, client_model, joint)),))
    inputs = tuple(
        AllocationInput(client_model, Fraction(quarters, 4), update) for quarters in (0, 1, 4)
    )
    variances = [
        model["norm.running_var"] for model in (after, *allocate_step(joint, after, inputs))
    ]
    assert variances == [2, 3, 2.75, 2]
