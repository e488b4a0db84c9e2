"""Base classes and helpers for attacks. Honest protocol code does not import this module."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from bladenet.consensus.aggregation import calculate_update
from bladenet.consensus.role_assignment import derive_random_number
from bladenet.models.task import BatchTransform, Task
from bladenet.plugins import wrap_user_errors
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address
from bladenet.roles import worker
from bladenet.roles.attempt_context import AttemptContext, Phase, RoleCoroutine, RoleSteps
from bladenet.roles.peer import RoleHandlers
from bladenet.strategies.vectors import Matrix, Vector, stack_updates, unflatten_parameters

# From the coalition's honest updates, one per row, to the update that all its workers send.
CraftFunction = Callable[[Matrix, np.random.Generator], Vector]


@dataclass
class Coalition:
    """The hostile peers, by participant index (`places`) and by address (`members`).

    `shared` holds their honest updates by height and attempt.
    """

    places: frozenset[int]
    members: frozenset[Address]
    shared: dict[tuple[int, int], dict[Address, Tensors]] = field(default_factory=dict)


class Attack:
    """Base class of attacks; it behaves honestly.

    A subclass overrides `update` to change the submitted update, `conduct` to replace role
    handlers, or `task` to wrap the task.
    """

    def update(self, turn: AttemptContext, coalition: Coalition) -> RoleSteps[Tensors]:
        """Return the update that a hostile worker submits in the attempt `turn`."""
        return (yield from train_update(turn))

    def conduct(self, honest: RoleHandlers, coalition: Coalition) -> RoleHandlers:
        """Return the role handlers of a hostile peer, derived from the `honest` ones."""
        return replace(honest, work=partial(self.work, coalition=coalition))

    def task(self, task: Task, coalition: Coalition) -> Task:
        """Return the task that the run uses in place of `task`."""
        return task

    def work(self, turn: AttemptContext, coalition: Coalition) -> RoleCoroutine:
        """Run the worker role: submit the result of `update` with a random data hash."""
        update = yield from self.update(turn, coalition)
        # Nobody can check a data hash, so it claims new data every time.
        yield from worker.submit_update(turn, update, create_attack_rng(turn, turn.me).bytes(32))


class CraftedAttack(Attack):
    """The hostile workers train honestly, pool their updates, and submit `craft` of those.

    Commitments keep them from seeing the honest workers' updates.
    """

    def __init__(self, craft: CraftFunction) -> None:
        self._craft = craft

    def update(self, turn: AttemptContext, coalition: Coalition) -> RoleSteps[Tensors]:
        """Return the update crafted from the pooled updates of `coalition`."""
        attempt_key = (turn.deal.height, turn.deal.attempt)
        coalition.shared = {attempt_key: coalition.shared.get(attempt_key, {})}
        pool = coalition.shared[attempt_key]
        pool[turn.me] = yield from train_update(turn)
        yield from turn.wait(Phase.COMMIT / 2 + 0.01)
        updates = [pool[member] for member in sorted(pool)]
        if len(updates) == 1:  # A standard deviation needs two rows.
            updates.append((yield from train_update(turn, seed_offset=1)))
        return unflatten_parameters(
            self._craft(stack_updates(updates), create_attack_rng(turn)), updates[0]
        )


class Poisoning(Attack):
    """The hostile workers train on batches that `edit(inputs, targets)` has rewritten."""

    def __init__(self, edit: BatchTransform) -> None:
        self._batch_transform = partial(_transform_batch, edit)

    def update(self, turn: AttemptContext, coalition: Coalition) -> RoleSteps[Tensors]:
        """Return an update trained on transformed batches."""
        return (yield from train_update(turn, self._batch_transform))


class TaskWrapper:
    """Delegates to `task` every attribute that a subclass does not define."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def __getattr__(self, name: str) -> Any:
        # Not `self._task`, which would recurse during unpickling.
        return getattr(object.__getattribute__(self, "_task"), name)


def _transform_batch(batch_transform: BatchTransform, inputs: Any, targets: Any) -> tuple[Any, Any]:
    with wrap_user_errors("the attack's edit failed"):
        inputs, targets = batch_transform(inputs, targets)
    return inputs, targets


def train_update(
    turn: AttemptContext, batch_transform: BatchTransform | None = None, seed_offset: int = 0
) -> RoleSteps[Tensors]:
    """Train locally and return the difference from the global model.

    `batch_transform` is applied to each batch, and `seed_offset` is added to the job's seed.
    """
    job = worker.create_training_job(turn)
    [trained] = yield from turn.compute(
        [replace(job, batch_transform=batch_transform, seed=job.seed + seed_offset)]
    )
    return calculate_update(trained.model, turn.model)


def create_attack_rng(turn: AttemptContext, *purpose: bytes) -> np.random.Generator:
    """Return a generator seeded by the genesis seed, the height, the attempt and `purpose`."""
    assignment = turn.deal
    return np.random.default_rng(
        derive_random_number(
            turn.genesis.seed, "attack", assignment.height, assignment.attempt, *purpose
        )
    )
