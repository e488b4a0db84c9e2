import pytest
import torch

from bladenet.models.detection.average_precision import calculate_average_precisions, calculate_map
from bladenet.models.detection.boxes import (
    CELL_PIXELS,
    Boxes,
    Detections,
    calculate_total_loss,
    decode_boxes,
)
from bladenet.models.detection.muon import MAX_GAIN, Muon
from bladenet.models.training import run_training_loop

ROWS, COLUMNS, SIZE = 8, 12, (192, 128)


def make_boxes(*rows):
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 5)
    return Boxes(table[:, 1:], table[:, 0].long())


def make_detections(*rows):
    plain = make_boxes(*(row[:5] for row in rows))
    return Detections(plain.corners, plain.labels, torch.tensor([row[5] for row in rows]))


def make_background_output():
    output = torch.zeros(ROWS, COLUMNS, 2, 5)
    output[..., 0] = -9
    return output


def test_outputs_that_minimise_the_loss_decode_to_the_ground_truth():
    # A defect at its insulator's centre, a sliver thinner than a cell, and a box in a corner.
    truth = make_boxes(
        (0, 10, 40, 180, 80), (1, 85, 50, 105, 68), (0, 30, 97, 90, 103), (1, 0, 0, 9, 9)
    )
    output = make_background_output()[None].clamp(min=-4).requires_grad_()
    size = torch.full_like(output, 0.5)
    for _ in range(60):
        (gradient,) = torch.autograd.grad(calculate_total_loss(output, [truth]), output)
        output.data -= size * gradient.sign()
        size *= 0.92
    result = decode_boxes(output[0].detach(), SIZE)
    assert len(result.labels) == len(truth.labels)
    for corners, label in zip(truth.corners, truth.labels, strict=True):
        assert (result.corners[result.labels == label] - corners).abs().amax(1).min() < 1


def test_size_loss_gradient_is_equal_for_small_and_large_boxes():
    def sum_size_gradients(truth):
        output = make_background_output()[None].requires_grad_()
        (gradient,) = torch.autograd.grad(calculate_total_loss(output, [truth]), output)
        return float(gradient[..., 3:].abs().sum())

    small, large = make_boxes((0, 80, 50, 104, 70)), make_boxes((0, 4, 4, 188, 124))
    assert sum_size_gradients(small) == pytest.approx(sum_size_gradients(large), rel=0.1)


def test_loss_on_an_empty_image_penalises_only_false_detections():
    output = make_background_output()
    assert calculate_total_loss(output[None], [make_boxes()]) < 1e-6
    assert len(decode_boxes(output, SIZE).labels) == 0
    output[2, 2, 0, 0] = 3
    assert calculate_total_loss(output[None], [make_boxes()]) > 1


def test_decoded_boxes_are_clipped_to_the_image_and_exclude_the_padding():
    output = make_background_output()
    output[0, 5, 0] = output[0, 11, 1] = torch.tensor([3, 0, 0, 0.7, 0.7])
    result = decode_boxes(output, (6 * CELL_PIXELS, 128))
    assert result.labels.tolist() == [0]
    assert result.corners[0, 1:3].tolist() == pytest.approx([0, 6 * CELL_PIXELS])


@pytest.mark.parametrize("wild", [float("nan"), float("inf"), -float("inf"), 1e30])
def test_non_finite_outputs_decode_to_finite_boxes(wild):
    output = torch.full((ROWS, COLUMNS, 2, 5), wild)
    output[:2, :, :, :3] = torch.tensor([5.0, 0, 0])
    result = decode_boxes(output, SIZE)
    assert result.corners.isfinite().all()
    assert 0 <= calculate_average_precisions([result], [make_boxes((0, 5, 5, 30, 30))], 2)[0] < 0.1


def test_average_precision_follows_cocos_rules():
    truths = [make_boxes((0, 0, 0, 10, 10), (0, 50, 50, 60, 60), (1, 0, 0, 10, 10)), make_boxes()]
    detections = [
        # At an IoU of 0.55 a box is right, and at 0.45 wrong.
        make_detections((0, 0, 0, 10, 5.5, 0.9), (0, 50, 50, 60, 60, 0.5), (1, 0, 0, 10, 4.5, 0.9)),
        make_detections((0, 0, 0, 10, 10, 0.7), (2, 0, 0, 10, 10, 0.7)),
    ]
    precisions = calculate_average_precisions(detections, truths, 3)
    assert precisions == [pytest.approx((51 + 50 * 2 / 3) / 101), 0, None]
    assert calculate_map(precisions) == precisions[0] / 2
    assert calculate_average_precisions([make_detections(), make_detections()], truths, 3) == [
        0,
        0,
        None,
    ]
    assert (
        calculate_map(calculate_average_precisions([make_detections()], [make_boxes()], 1)) is None
    )


@pytest.mark.parametrize("shape", [(6, 20), (20, 6), (6, 5, 3, 3)])
def test_muon_steps_about_equally_far_in_every_direction(shape):
    parameter = torch.nn.Parameter(torch.zeros(shape))
    gradient = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    gradient[0] *= 30
    Muon([parameter], [0.01]).step((parameter * gradient).sum().backward)
    singular_values = torch.linalg.svdvals(parameter.detach().flatten(1))
    assert singular_values.max() < 2 * singular_values.min()
    assert float(parameter.detach().square().mean().sqrt()) == pytest.approx(0.01, rel=0.35)
    assert (parameter * gradient).sum() < 0


def test_muon_bounds_row_norms_by_max_gain():
    parameter = torch.nn.Parameter(torch.zeros(4, 9))
    optimiser = Muon([parameter], [0.1] * 50)
    batches = [torch.eye(4, 9)] * 50
    run_training_loop([parameter], optimiser, batches, lambda batch: (parameter * batch).sum())
    assert parameter.norm(dim=1).tolist() == pytest.approx([MAX_GAIN] * 4)
