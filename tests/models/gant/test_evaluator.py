import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from bladenet.models.classification.card import ClassifierCard
from bladenet.models.classification.network import Classifier
from bladenet.models.gant import evaluator, formulas
from bladenet.models.gant.evaluator import GantEvaluator
from bladenet.models.gant.generator import train_generator
from bladenet.models.training import get_weights
from bladenet.settings.gant import GantSettings

VECTORS = json.loads(Path(__file__).with_name("vectors.json").read_text())
SAMPLES = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)


@pytest.mark.parametrize("variant", ["default", "published"])
def test_discriminator_targets_match_the_test_vectors(variant):
    case = VECTORS["targets"]
    uncertainty = formulas.calculate_uncertainty(
        torch.tensor(case["joint_model_softmax"], dtype=torch.float64)
    )
    real, fake = formulas.calculate_discriminator_targets(
        uncertainty, uncertainty, variant == "published"
    )
    assert uncertainty.tolist() == pytest.approx(case["expected_Y"])
    assert real.tolist() == pytest.approx(case["expected_real_target"])
    assert fake.tolist() == pytest.approx(case["expected_fake_target"][variant])


@pytest.mark.parametrize("case", VECTORS["scores"], ids=lambda case: case["name"])
def test_default_and_published_scores_match_the_test_vectors(case):
    counts = np.array(case["confusion_label_by_prediction"], float)
    published = formulas.calculate_published_score(counts, case["declared_label_shares"])
    assert {"default": formulas.calculate_score(counts), "published": published} == pytest.approx(
        case["expected"]
    )


@settings(max_examples=40)
@given(arrays(float, (4, 4), elements=st.integers(0, 9)), st.integers(0, 3))
def test_score_ignores_class_frequency_and_is_zero_for_random_guesses(counts, row):
    assert 0 <= formulas.calculate_score(counts) <= 1
    blind = np.outer(counts.sum(1), counts[row])
    assert formulas.calculate_score(blind) == pytest.approx(0)
    common = counts.copy()
    common[row] *= 50
    assert formulas.calculate_score(common) == pytest.approx(formulas.calculate_score(counts))


def test_generated_images_depend_on_seed_guide_and_variant():
    def generate_images(state=0, confidence=0.9, published=False, guided=True):
        def predict_probabilities(pixels):
            return torch.tensor([[confidence, 1 - confidence]]).repeat(len(pixels), 1)

        *_, (last, _) = train_generator(SAMPLES, predict_probabilities, 3, state, published, guided)
        return last.tobytes()

    default_images, untouched = generate_images(), torch.get_rng_state()
    assert generate_images() == default_images
    assert default_images not in (
        generate_images(state=1),
        generate_images(confidence=0.6),
        generate_images(published=True),
    )
    assert generate_images(guided=False) == generate_images(guided=False, confidence=0.6)
    assert torch.equal(torch.get_rng_state(), untouched)


@pytest.mark.parametrize(
    ("overrides", "guided", "expected"),
    [
        ({}, True, {0: [50, 51], 1: [199, 198]}),
        ({"max_doubt": 0.1}, True, {0: [50, 51]}),
        ({}, False, {0: [189, 188], 1: [199, 198]}),
    ],
)
def test_generated_set_holds_the_least_uncertain_images_of_each_class(
    monkeypatch, overrides, guided, expected
):
    def generate_stub_steps(*_):
        for step in range(200):
            first = 1 - step / 1000 if step < 190 else (389 - step) / 1000
            yield np.full((1, 32, 32, 3), step, np.uint8), torch.tensor([[first, 1 - first]])

    monkeypatch.setattr(evaluator, "train_generator", generate_stub_steps)
    card = ClassifierCard("classify", ("a", "b"), 32, 4)
    gant_evaluator = GantEvaluator(card, GantSettings(steps=200, per_class=2, **overrides))
    test_set = gant_evaluator.generate_test_set(SAMPLES, get_weights(Classifier(2, 4)), 0, guided)
    assert {
        n: test_set.pixels[test_set.labels == n, 0, 0, 0].tolist() for n in set(test_set.labels)
    } == expected
