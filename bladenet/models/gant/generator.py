"""A small DCGAN whose discriminator targets depend on the joint model's uncertainty."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn

from bladenet.models.classification.network import to_inputs
from bladenet.models.classification.task import Pixels
from bladenet.models.gant.formulas import calculate_discriminator_targets, calculate_uncertainty
from bladenet.models.rng import use_seed

IMAGE_SIDE = 32  # Of the samples that leave their owners, and of the generated images.
LATENT_SIZE = 64
WIDTH = 16
BATCH_SIZE = 32
LEARNING_RATE = 0.001
BETAS = (0.5, 0.999)

Guide = Callable[[Pixels], Tensor]  # The joint model's probabilities of each class.


def train_generator(
    samples: Pixels, guide: Guide, steps: int, random_state: int, published: bool, guided: bool
) -> Iterator[tuple[Pixels, Tensor]]:
    """Train a GAN on `samples`, and yield each step's images with their `guide` probabilities.

    If `guided` is False, it is an ordinary least-squares GAN.
    """
    with use_seed(random_state):
        generator, discriminator = _build_generator(), _build_discriminator()
    rng = torch.Generator().manual_seed(random_state + 1)
    generator_optimiser, discriminator_optimiser = (
        torch.optim.Adam(network.parameters(), LEARNING_RATE, BETAS, fused=True)
        for network in (generator, discriminator)
    )
    real, real_uncertainty = to_inputs(samples), calculate_uncertainty(guide(samples))
    for _ in range(steps):
        rows = torch.randint(len(real), (BATCH_SIZE,), generator=rng)
        fake = generator(torch.randn(BATCH_SIZE, LATENT_SIZE, 1, 1, generator=rng))
        pixels = to_pixels(fake)
        probabilities = guide(pixels)
        real_targets, fake_targets = torch.ones(BATCH_SIZE), torch.zeros(BATCH_SIZE)
        if guided:
            real_targets, fake_targets = calculate_discriminator_targets(
                real_uncertainty[rows], calculate_uncertainty(probabilities), published
            )
        outputs = discriminator(torch.cat([real[rows], fake.detach()]))
        _step_optimiser(
            discriminator_optimiser,
            (outputs - torch.cat([real_targets, fake_targets])).square().mean(),
        )
        outputs = discriminator(fake)
        loss = -(outputs - fake_targets).square() if published else (outputs - 1).square()
        _step_optimiser(generator_optimiser, loss.mean())
        yield pixels, probabilities


def to_pixels(inputs: Tensor) -> Pixels:
    """Convert network `inputs` to uint8 images: the inverse of `to_inputs`."""
    scaled = ((inputs.detach() + 1) * 127.5).round().clamp(0, 255)
    return scaled.permute(0, 2, 3, 1).to(torch.uint8).contiguous().numpy()


def _step_optimiser(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    optimiser.zero_grad()
    torch.autograd.backward(loss, inputs=optimiser.param_groups[0]["params"])
    optimiser.step()


def _build_generator() -> nn.Module:
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise((LATENT_SIZE, 4 * WIDTH, 2 * WIDTH, WIDTH)):
        stride, padding = (1, 0) if not layers else (2, 1)
        upsampling = nn.ConvTranspose2d(in_channels, out_channels, 4, stride, padding, bias=False)
        layers += [upsampling, nn.BatchNorm2d(out_channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose2d(WIDTH, 3, 4, 2, 1), nn.Tanh())


def _build_discriminator() -> nn.Module:
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise((3, WIDTH, 2 * WIDTH, 4 * WIDTH)):
        layers += [nn.Conv2d(in_channels, out_channels, 4, 2, 1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, _MinibatchDeviation(), nn.Conv2d(8 * WIDTH, 1, 4), nn.Flatten(0))


class _MinibatchDeviation(nn.Module):
    """Appends each feature's standard deviation within the real or the generated batch.

    Without it, samples of very different classes cause mode collapse.
    """

    def forward(self, features: Tensor) -> Tensor:
        batches = torch.unflatten(features, 0, (-1, BATCH_SIZE))
        deviation = (batches.var(1, keepdim=True) + 1e-8).sqrt().mean((3, 4), keepdim=True)
        return torch.cat([features, deviation.expand_as(batches).flatten(0, 1)], 1)
