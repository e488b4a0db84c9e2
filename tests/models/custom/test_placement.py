"""Tensors that the user leaves on the CPU reach the model's device. Fake tensors need no GPU."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

from bladenet import Lesson, TorchTask
from bladenet.models.custom.placement import DeviceMatching, call_model
from bladenet.models.custom.samples import Samples
from tests.support.own import FEATURES, QUADRANT_LABELS, build_network, load_plugin_task

CLASS_WEIGHTS = torch.tensor([1.0, 2, 3, 4])
LOSSES = {
    "module": nn.CrossEntropyLoss(CLASS_WEIGHTS),
    "partial": partial(functional.cross_entropy, weight=CLASS_WEIGHTS),
    "global": lambda outputs, targets: functional.cross_entropy(outputs * CLASS_WEIGHTS, targets),
}


class Scaled(nn.Linear):
    """Holds a tensor that `Module.to` does not move."""

    def __init__(self):
        super().__init__(8, 4)
        self.scale = torch.ones(8)

    def forward(self, inputs):
        return super().forward(inputs * self.scale)


@pytest.mark.parametrize("model", [build_network, Scaled])
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_weighted_loss_trains_on_another_device(model, loss):
    gradient_devices = []

    def create_optimiser(parameters):
        parameters[0].register_hook(lambda gradient: gradient_devices.append(gradient.device.type))
        return torch.optim.SGD(parameters, 0.1)

    torch_task = TorchTask(
        model=model, data=(FEATURES, QUADRANT_LABELS), loss=loss, optimiser=create_optimiser
    )
    trainer, module = load_plugin_task(torch_task, steps=2)._trainer, model().to("meta")
    gradient_devices.clear()
    trainer.train_module(
        module, Samples.from_data((FEATURES, QUADRANT_LABELS), "data"), Lesson(0, 0), None
    )
    assert gradient_devices == ["meta", "meta"]
    assert LOSSES["module"].weight.is_cpu


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_loss_needs_device_matching(loss):
    with FakeTensorMode(allow_non_fake_inputs=True):
        outputs = torch.zeros(2, 4, device="meta")
        targets = torch.zeros(2, dtype=torch.long, device="meta")
        with pytest.raises(RuntimeError, match="device"):
            loss(outputs, targets)
        with DeviceMatching():
            assert loss(outputs, targets).is_meta


def test_an_in_place_call_writes_to_its_own_tensor():
    with FakeTensorMode():
        total = torch.zeros(3)
        with DeviceMatching():
            assert total.add_(torch.ones(3, device="meta")) is total


def test_an_error_with_another_cause_is_raised_unchanged():
    with pytest.raises(RuntimeError, match="must have same reduction dim"):
        call_model(nn.Linear(7, 4, device="meta"), torch.zeros(2, 8, device="meta"))
