import copy

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from bladenet.models.sensor.gated_norm import ChannelGate
from bladenet.models.sensor.network import BladeNetwork, ClusterHead
from bladenet.models.training import FusedAdam, get_weights, run_training_loop
from scripts.flower import plain


def test_attention_matches_the_reference_values():
    attention = ChannelGate(4)
    attention.kernel.data = torch.tensor([0.2, 0.5, -0.3])
    x = torch.tensor([[1.0, 2, 3, 2], [0, -1, 1, 0], [4, 0, 0, 0], [-1, -2, -3, -2]])
    gate = torch.tensor([0.9002495109, 0.5, 0.9734030064, 0.3775406688])
    norm = torch.nn.BatchNorm1d(4).eval()
    norm.bias.data += 10  # Clear of the ReLU.
    out = attention(x.T[None, :, None].contiguous(), norm)
    assert_close(out[0, :, 0].T - 10, x * gate[:, None], atol=1e-4, rtol=0)


def test_the_cluster_head_matches_the_reference_values():
    features = torch.tensor(
        [[0, 0], [1, 0], [0, 1], [1, 1], [1.5, 1], [0.5, 0], [2, 1.5], [1, 1.5]]
    )
    labels = torch.tensor([0, 0, 0, 0, 0, 0, 1, 1])
    icing = torch.tensor([
        0.0217626836, 0.1053740885, 0.1411761354, 0.4653334866,
        0.6669548852, 0.0486966746, 0.9260663475, 0.702892745,
    ])  # fmt: skip
    head = ClusterHead(2)
    [logits] = head(features[None], labels[None])
    assert_close(logits.softmax(1)[:, 1], icing)
    assert functional.cross_entropy(logits, labels).item() == pytest.approx(0.3113020117)

    for _ in range(200):
        head(features[None], labels[None])
    assert_close(head.centres, torch.tensor([[0.6666666667, 0.5], [1.5, 1.5]]))
    assert_close(head(features[None])[0].softmax(1)[:, 1], icing)


def test_cluster_centre_is_unchanged_by_a_batch_without_its_class():
    head = ClusterHead(2)
    head.centres += 3
    head(torch.zeros(1, 4, 2), torch.zeros(1, 4, dtype=torch.long))
    assert head.centres[1].tolist() == [3, 3]
    assert (head.centres[0] < 3).all()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("steps", [2, 3, 16, 32, 33])
def test_outputs_and_gradients_match_the_plain_torch_network(training, steps):
    torch.manual_seed(steps)
    actual_network, reference_network = (
        BladeNetwork(5, "linear").double(),
        plain.PlainNetwork(5).double(),
    )
    for parameter in actual_network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    reference_network.load_state_dict(
        {
            k: torch.tensor(v)
            for k, v in plain.transpose_kernels(get_weights(actual_network)).items()
        }
    )
    windows = torch.randn(6, steps, 5, dtype=torch.float64) + 0.5
    windows[0] = windows[0, 0]  # A padded history, in which maxima tie.
    for network in (actual_network, reference_network):
        network.train()(windows)  # So that the statistics are not the initial ones.
        network.train(training)(windows).square().sum().backward()
    for actual, expected in zip(
        actual_network.parameters(), reference_network.parameters(), strict=True
    ):
        assert_close(
            actual.grad.permute(2, 1, 0) if actual.ndim == 3 else actual.grad, expected.grad
        )
    assert_close(
        plain.transpose_kernels(get_weights(actual_network)), get_weights(reference_network)
    )
    with torch.inference_mode():
        assert_close(actual_network(windows), reference_network(windows))


def test_bfloat16_matmul_gives_nearly_the_same_gradients():
    windows, gradients = torch.randn(32, 16, 5, generator=torch.Generator().manual_seed(0)), []
    for matmul_dtype in (None, torch.bfloat16):
        torch.manual_seed(0)
        network = BladeNetwork(5, "linear", matmul_dtype=matmul_dtype).eval()
        network(windows).square().mean().backward()
        gradients.append(
            torch.cat([parameter.grad.flatten() for parameter in network.parameters()])
        )
    assert not torch.equal(*gradients)
    assert functional.cosine_similarity(*gradients, dim=0) > 0.99


def test_fused_adam_matches_torch_adam():
    torch.manual_seed(0)
    actual_network = BladeNetwork(5, "linear").double()
    reference_network = copy.deepcopy(actual_network)
    fused, reference = (
        FusedAdam(actual_network.parameters(), 0.01),
        torch.optim.Adam(reference_network.parameters(), 0.01),
    )
    for windows in torch.randn(4, 8, 16, 5, dtype=torch.float64):
        # In double precision, because Adam magnifies rounding in small gradients.
        run_training_loop(
            actual_network.parameters(),
            fused,
            [windows],
            lambda x: actual_network(x).square().mean(),
        )
        reference.zero_grad()
        reference_network(windows).square().mean().backward()
        reference.step()
    assert_close(actual_network.state_dict(), reference_network.state_dict(), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("head", ["linear", "cluster"])
@pytest.mark.parametrize("training", [True, False])
def test_a_step_mixes_no_tensors_of_two_devices(head, training):
    """torch refuses that on `meta` as it does on a GPU."""
    network = BladeNetwork(5, head)
    stack = network.stack_models([get_weights(network)] * 2).to("meta").train(training)
    windows, labels = torch.randn(2, 8, 16, 5), torch.arange(16).view(2, 8) % 2
    batch = windows.to("meta"), labels.to("meta")
    optimiser = FusedAdam(stack.parameters(), 0.01, copies=2)
    run_training_loop(stack.parameters(), optimiser, [batch], lambda batch: stack(*batch).sum())
    assert all(parameter.is_meta for parameter in stack.state_dict().values())
