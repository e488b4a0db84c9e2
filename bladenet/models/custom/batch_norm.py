"""Learns batch-norm statistics without putting any owner's into the public initial model.

An update is aggregated with a weight below 1. So for some rounds the statistics lie between their
defaults and the true values, where a harmful update cannot be told from an honest one. Until they
have converged, each peer therefore uses those of its own samples.

A worker sets a layer's batch counter to `CONVERGED_COUNT`. The counter is aggregated along with the
statistics, and so measures their convergence.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from bladenet.models.custom.modules import predict_batches
from bladenet.models.custom.samples import Samples
from bladenet.models.rng import sample_validation_indices, use_seed

BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
CONVERGED_COUNT = 10**6
TOLERANCE = 0.01
MEASURED_BATCHES = 4
# Added to the loss during warm-up. No peer validates the statistics then, so an update that resets
# a counter must be pruned, and its block vetoed.
UNCONVERGED_PENALTY = 0.25


class BatchNormWarmup:
    """Manages the batch-norm layers of `initial_module` that have no pretrained statistics."""

    def __init__(self, initial_module: nn.Module, batch_size: int) -> None:
        self._sample_count = MEASURED_BATCHES * batch_size
        self._layer_names = [
            name
            for name, layer in initial_module.named_modules()
            if isinstance(layer, BATCH_NORM_TYPES) and layer.num_batches_tracked == 0
        ]

    def prepare_module(self, module: nn.Module, samples: Samples) -> float:
        """Give an unconverged `module` the statistics of `samples`, and return its loss penalty."""
        fractions = [int(counter) / CONVERGED_COUNT for counter in self._get_counters(module)]
        if max(fractions, default=0) > 1 + TOLERANCE:  # The penalty would end early.
            return math.nan
        if min(fractions, default=1) >= 1 - TOLERANCE:
            return 0
        if len(samples) > 1:
            self._measure_statistics(
                module, samples[sample_validation_indices(len(samples), self._sample_count)]
            )
        return UNCONVERGED_PENALTY

    @contextmanager
    def track_training(self, module: nn.Module, samples: Samples) -> Iterator[None]:
        """Prepare `module` for local training, and set its counters to `CONVERGED_COUNT`
        afterwards.
        """
        self.prepare_module(module, samples)
        for counter in self._get_counters(module):
            counter.zero_()  # A layer without momentum averages over that many batches.
        yield
        for counter in self._get_counters(module):
            counter.fill_(CONVERGED_COUNT)

    def _get_counters(self, module: nn.Module) -> list[Tensor]:
        return [
            module.get_submodule(n).get_buffer("num_batches_tracked") for n in self._layer_names
        ]

    def _measure_statistics(self, module: nn.Module, samples: Samples) -> None:
        layers = [
            x
            for x in map(module.get_submodule, self._layer_names)
            if isinstance(x, BATCH_NORM_TYPES)
        ]
        momenta = [layer.momentum for layer in layers]
        for layer in layers:
            layer.train().momentum = 1.0
        with use_seed(0):
            predict_batches(module, [samples.to_batch()])
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.eval().momentum = momentum
