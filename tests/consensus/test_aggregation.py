import gc
import math
import pickle
import tracemalloc
import weakref
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bladenet.consensus.aggregation import (
    build_candidate_model,
    calculate_step,
    calculate_update,
    check_update,
    combine_updates,
)
from bladenet.consensus.membership import cap_sample_counts
from bladenet.consensus.similarity import calculate_cosine
from bladenet.models.sensor.network import BladeNetwork
from bladenet.models.training import get_weights, set_weights
from bladenet.primitives.layout import CHUNK_SIZE, LARGE_MODEL_BYTES
from bladenet.primitives.protocol_errors import MisshapenUpdate, NonFiniteUpdate
from bladenet.primitives.tensors import Tensors

WORKER = bytes(20)
UPDATES = [
    Tensors({"w": np.array(values)}) for values in ([3.0, 4], [0.0, 1], [-2.0, 0], [30.0, -40])
]
SAMPLES = [100, 200, 300, 100_000]
ZERO = Tensors({"w": np.zeros(2)})


def weight_by_samples(samples):
    return tuple((n / sum(samples), update) for n, update in zip(samples, UPDATES, strict=True))


def test_combine_updates_matches_reference_values():
    assert combine_updates(ZERO, weight_by_samples(SAMPLES))["w"] == pytest.approx(
        [29.8180914513, -39.7554671968]
    )
    # The reference bounds are twice the median length, 3.5, and twice the median count, 250.
    bounded = combine_updates(ZERO, weight_by_samples([100, 200, 300, 500]), 7.0)
    assert bounded["w"] == pytest.approx([1.6363636364, -2.0])


def test_sample_counts_are_capped_and_empty_peers_do_not_lower_the_cap():
    assert cap_sample_counts([0, 0, 0, 0, 100, 200, 10**9]) == [0, 0, 0, 0, 100, 200, 400]


def test_combining_no_updates_returns_the_same_model():
    assert combine_updates(UPDATES[0], ()) is UPDATES[0]


def test_aggregation_preserves_types_of_counters_flags_and_batch_norm_statistics():
    network = BladeNetwork(3, "cluster")
    model = Tensors(dict(get_weights(network)) | {"flag": np.array([True, False])})
    [counter, *_] = (name for name in model if name.endswith("num_batches_tracked"))
    [variance, *_] = (name for name in model if name.endswith("running_var"))

    def make_update(steps, spread):
        changed = {counter: np.array(steps), variance: model[variance] * np.float32(spread)}
        return calculate_update(Tensors(dict(model) | changed | {"flag": ~model["flag"]}), model)

    after = combine_updates(model, ((0.25, make_update(10, 0.5)), (0.75, make_update(31, 0.1))))
    assert {n: (a.dtype, a.shape) for n, a in after.items()} == {
        n: (a.dtype, a.shape) for n, a in model.items()
    }
    assert after[counter] == 26
    assert after[variance] == pytest.approx(0.2 * model[variance])
    assert after["flag"].tolist() == [False, True]
    set_weights(network, {name: array for name, array in after.items() if name != "flag"})
    assert get_weights(network)[counter] == 26


@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=1, max_size=200))
def test_norm_sums_squares_sequentially(values):
    total = 0.0
    for value in values:
        total += value * value
    assert Tensors({"w": np.float32(values), "n": np.array(9)}).norm == math.sqrt(total)


@given(st.lists(st.floats(-(2.0**127), 2.0**127, width=32), min_size=2, max_size=2))
def test_no_update_moves_the_model_further_than_the_bound(values):
    model = Tensors({"w": np.zeros(2, np.float32)})
    after = combine_updates(model, ((1.0, Tensors({"w": np.float32(values)})),), 3.0)
    assert sum(Fraction(float(x)) ** 2 for x in after["w"]) <= 9.00001


def test_the_digest_is_fixed_and_covers_names_shapes_and_types():
    values = np.arange(6, dtype=np.float32)
    same = [{"a": values.reshape(2, 3)}, {"a": np.asfortranarray(values.reshape(2, 3))}]
    same.append({"a": values.reshape(2, 3).astype(">f4")})
    assert {Tensors(arrays).digest.hex()[:16] for arrays in same} == {"5f41967e477fd6c2"}
    different = [
        {"a": values},
        {"b": values},
        {"a": values.reshape(3, 2)},
        {"a": values.view("i4")},
    ]
    assert len({Tensors(arrays).digest for arrays in [*different, same[0]]}) == 5


@pytest.mark.parametrize(
    ("arrays", "refusal"),
    [
        ({"w": np.array([np.nan, 0])}, NonFiniteUpdate),
        ({"w": np.array([0, -np.inf])}, NonFiniteUpdate),
        ({"w": np.zeros(3)}, MisshapenUpdate),
        ({"w": np.zeros((1, 2))}, MisshapenUpdate),
        ({"w": np.zeros(2, np.float32)}, MisshapenUpdate),
        ({"w": np.zeros(2), "extra": np.zeros(1)}, MisshapenUpdate),
        ({}, MisshapenUpdate),
    ],
)
def test_invalid_update_raises_the_specific_protocol_error(arrays, refusal):
    check_update(UPDATES[0], ZERO, WORKER)
    with pytest.raises(refusal):
        check_update(Tensors(arrays), ZERO, WORKER)


def make_mixed_tensors(seed, value_count, scale=1.0):
    """Floats of three types, interleaved by name, among integers and an empty array."""
    rng = np.random.default_rng(seed)
    sizes = {"a": value_count, "b": 7, "c": CHUNK_SIZE + 1, "d": 5, "e": 0, "f": 3}
    types = dict(zip(sizes, ("f4", "f8", "f4", "f2", "f4", "f8"), strict=True))
    floats = {n: (scale * rng.normal(size=size)).astype(types[n]) for n, size in sizes.items()}
    return Tensors(floats | {"bb": rng.integers(9, size=(2, 2), dtype="i4"), "g": np.array(seed)})


@pytest.mark.parametrize("values", [1, 2 * CHUNK_SIZE + 3, LARGE_MODEL_BYTES // 4])
def test_chunked_aggregation_is_bit_identical_to_whole_array_arithmetic(values):
    model = make_mixed_tensors(0, values)
    updates = [calculate_update(make_mixed_tensors(seed, values), model) for seed in (1, 2)]
    weights, bound, expected = (0.3, 0.6), 100.0, {}
    floats = [[a for a in u.values() if a.size and a.dtype.kind == "f"] for u in updates]
    squares = [[np.cumsum(np.square(a, dtype="f8"))[-1] for a in arrays] for arrays in floats]
    lengths = [math.sqrt(math.fsum(sums)) for sums in squares]
    for name, array in model.items():
        total, is_float = array.astype("f8"), array.dtype.kind == "f"
        for weight, update, size in zip(weights, updates, lengths, strict=True):
            total += (weight * bound / size if is_float else weight) * update[name].astype("f8")
        expected[name] = (total if is_float else np.rint(total)).astype(array.dtype)
    assert [update.norm for update in updates] == lengths and min(lengths) > bound
    assert combine_updates(model, tuple(zip(weights, updates, strict=True)), bound) == Tensors(
        expected
    )
    candidate, combined = (
        build_candidate_model(model, 0.3, updates[0], bound),
        combine_updates(model, ((0.3, updates[0]),), bound),
    )
    assert candidate == combined == Tensors(pickle.loads(pickle.dumps(candidate)))
    assert Tensors.from_bytes(candidate.to_bytes()) == combined
    assert calculate_step(combined, model) == calculate_update(combined, model)


def test_large_model_is_combined_and_scored_without_extra_copies():
    model, update = (Tensors({"w": np.full(LARGE_MODEL_BYTES, x, np.float32)}) for x in (1, 2))
    tracemalloc.start()
    try:
        assert (
            build_candidate_model(model, 0.5, update, 9.0) != model
            and calculate_cosine(model, update) > 0.999
        )
        assert tracemalloc.get_traced_memory()[1] < 0.1 * model.layout.byte_count
        combine_updates(model, ((0.5, update),), 9.0)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * model.layout.byte_count
    finally:
        tracemalloc.stop()


def test_combined_model_is_cached_only_while_referenced():
    combined = combine_updates(ZERO, weight_by_samples(SAMPLES))
    assert combine_updates(ZERO, weight_by_samples(SAMPLES)) is combined
    reference = weakref.ref(combined)
    del combined
    gc.collect()
    assert reference() is None


def test_tensors_are_a_copy_that_cannot_be_changed():
    source = np.ones(3)
    tensors = Tensors({"w": source})
    source[0] = 2
    for instance in (
        tensors,
        pickle.loads(pickle.dumps(tensors)),
        calculate_update(tensors, tensors),
    ):
        assert instance["w"][0] == instance["w"][1] and not instance["w"].flags.writeable


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_cosine_is_independent_of_the_norms(scale):
    first, second = (Tensors({"w": np.float32(values) * scale}) for values in ([3, 4], [4, 3]))
    assert calculate_cosine(first, second) == pytest.approx(0.96)
    assert calculate_cosine(first, calculate_update(first, first)) == 0


def test_unchanged_infinite_mask_gives_a_valid_update():
    model, trained = (Tensors({"w": np.array([x, -np.inf])}) for x in (1.0, 3.0))
    check_update(update := calculate_update(trained, model), model, WORKER)
    assert combine_updates(model, ((0.5, update),), 9.0)["w"].tolist() == [2, -np.inf]


def test_combine_updates_accepts_float64_update_of_a_subset_of_arrays():
    model = Tensors({"v": np.float32([1]), "w": np.float32([1]), "n": np.array(3)})
    after = combine_updates(model, ((1.0, Tensors({"w": np.array([2**-24 + 2**-50])})),))
    assert after == Tensors({**model, "w": np.float32([1 + 2**-23])})
