import pytest
import torch

from bladenet.models.sensor.attention import ATTENTIONS
from bladenet.models.sensor.network import BladeNetwork


@pytest.mark.parametrize("name", ["blade", *ATTENTIONS])
def test_each_attention_module_has_gradients_and_independent_rows(name):
    torch.manual_seed(0)
    network, windows = BladeNetwork(5, "linear", name).eval(), torch.randn(6, 16, 5)
    logits = network(windows)
    assert torch.allclose(logits[:1], network(windows[:1]), atol=1e-5)
    assert all(g.any() for g in torch.autograd.grad(logits.square().sum(), network.parameters()))


def test_attention_modules_give_distinct_outputs():
    x = torch.randn(16, 2, 8, generator=torch.Generator().manual_seed(0))
    outputs = set()
    for build in ATTENTIONS.values():
        torch.manual_seed(0)
        outputs.add(round(float(build(8)(x).detach().abs().sum()), 3))
    assert len(outputs) == len(ATTENTIONS)
