"""Attacks on the payouts: claiming pay without doing the work."""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from bladenet.consensus.aggregation import calculate_update
from bladenet.experiments.attacks.base import (
    Attack,
    Coalition,
    TaskWrapper,
    create_attack_rng,
    train_update,
)
from bladenet.models.task import Task
from bladenet.primitives.tensors import Tensors
from bladenet.roles.attempt_context import AttemptContext, RoleSteps
from bladenet.strategies.vectors import unflatten_parameters

SAMPLE_COUNT_MULTIPLIER = 1000


class FreeRider(Attack):
    """Never trains, and submits noise with the median norm of the recent updates."""

    def update(self, turn: AttemptContext, coalition: Coalition) -> RoleSteps[Tensors]:
        """Return Gaussian noise."""
        yield from ()
        norms = [recent_update.tensors.norm for recent_update in turn.precedents]
        typical_norm = float(np.median(norms)) if norms else turn.rules.max_update_length / 3
        return _add_noise(turn, calculate_update(turn.model, turn.model), typical_norm)


class Sleeper(FreeRider):
    """Trains honestly for one epoch, and then behaves as a `FreeRider`."""

    def update(self, turn: AttemptContext, coalition: Coalition) -> RoleSteps[Tensors]:
        """Return an honest update in the first epoch, and noise afterwards."""
        if turn.deal.height <= turn.genesis.epoch.rounds:
            return (yield from train_update(turn))
        return (yield from super().update(turn, coalition))


class Copier(FreeRider):
    """Submits the latest honest update plus noise of `noise_ratio` times its norm."""

    def __init__(self, noise_ratio: float) -> None:
        self._noise_ratio = noise_ratio

    def update(self, turn: AttemptContext, coalition: Coalition) -> RoleSteps[Tensors]:
        """Return a noisy copy of the latest honest update, or pure noise if there is none."""
        honest = [
            recent_update.tensors
            for recent_update in turn.precedents
            if not recent_update.authors & coalition.members
        ]
        if not honest:
            return (yield from super().update(turn, coalition))
        return _add_noise(turn, honest[-1], self._noise_ratio * honest[-1].norm)


class InflatedCount(Attack):
    """Trains honestly, but registers `SAMPLE_COUNT_MULTIPLIER` times its real sample count."""

    def task(self, task: Task, coalition: Coalition) -> Task:
        """Wrap `task` so that the members of `coalition` report inflated sample counts."""
        return cast(Task, _InflatedCountTask(task, coalition))


class _InflatedCountTask(TaskWrapper):
    def __init__(self, task: Task, coalition: Coalition) -> None:
        super().__init__(task)
        self.participants = [
            replace(participant, samples=SAMPLE_COUNT_MULTIPLIER * participant.samples)
            if peer_index in coalition.places
            else participant
            for peer_index, participant in enumerate(task.participants)
        ]


def _add_noise(turn: AttemptContext, update: Tensors, noise_norm: float) -> Tensors:
    floats = update.to_vector()
    standard_deviation = noise_norm / math.sqrt(len(floats))
    return unflatten_parameters(
        create_attack_rng(turn, turn.me).normal(floats, standard_deviation), update
    )
