"""A worker trains, commits to its update, and reveals it once nobody can copy it any more."""

from dataclasses import replace

from bladenet.consensus.aggregation import calculate_update
from bladenet.consensus.messages import Update
from bladenet.consensus.role_assignment import derive_random_number
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Digest
from bladenet.roles.attempt_context import AttemptContext, Phase, RoleCoroutine, RoleSteps
from bladenet.roles.effects import TrainedModel, TrainModel

# With a data lag, this fraction is available at the start, and the rest arrives linearly.
INITIAL_DATA_FRACTION = 0.5


def run_worker(context: AttemptContext) -> RoleCoroutine:
    """Train and submit an update, unless the policy's effort is zero."""
    if context.plan.effort:
        trained = yield from train_model(context)
        yield from submit_update(
            context, calculate_update(trained.model, context.model), trained.data
        )


def run_worker_with_secret_randomness(context: AttemptContext) -> RoleCoroutine:
    """Like `run_worker`, but derive the randomness of training from the secret of `context.key`."""
    if context.plan.effort:
        [trained] = yield from context.compute([create_secret_training_job(context)])
        yield from submit_update(
            context, calculate_update(trained.model, context.model), trained.data
        )


def create_secret_training_job(context: AttemptContext) -> TrainModel:
    """Return the training job, with a `seed` and `entropy` that only `context.key` reproduces.

    The two are independent: a task may truncate `seed` until it can be searched for.
    """
    domain, assignment = context.ledger.domain, context.deal
    slot = (domain.chain_id, domain.contract, assignment.height, assignment.attempt)
    return replace(
        create_training_job(context),
        seed=derive_random_number(context.key.secret, "training seed", *slot) % 2**63,
        entropy=derive_random_number(context.key.secret, "training entropy", *slot),
    )


def train_model(context: AttemptContext) -> RoleSteps[TrainedModel]:
    """Run the training job of `context`, and return its result."""
    trained: TrainedModel = (yield from context.compute([create_training_job(context)]))[0]
    return trained


def create_training_job(context: AttemptContext) -> TrainModel:
    """Return the worker's training job, with a seed derived from the genesis seed."""
    assignment, policy, rounds = context.deal, context.plan, context.genesis.terms.rounds
    seed = (
        derive_random_number(
            context.genesis.seed, "train", context.me, assignment.height, assignment.attempt
        )
        % 2**63
    )
    available_data_fraction = 1.0
    if policy.lag_rounds is not None:
        available_data_fraction = (
            INITIAL_DATA_FRACTION
            + (1 - INITIAL_DATA_FRACTION) * _get_newest_data_round(context) / rounds
        )
    return TrainModel(
        context.model,
        seed,
        (assignment.height - 1) / rounds,
        policy.effort,
        available_data_fraction,
        policy.duration_ms,
    )


def submit_update(context: AttemptContext, tensors: Tensors, data: Digest) -> RoleCoroutine:
    """Commit to `tensors`, and reveal them once commitments are closed.

    `data` is the digest of the training data.
    """
    assignment = context.deal
    salt = derive_random_number(
        context.key.secret, "salt", context.ledger.head, assignment.attempt
    ).to_bytes(32)
    update = Update(tensors.digest, salt, data, _get_newest_data_round(context))
    yield context.send(update.to_commitment(context.me), to=assignment.committees[context.me])
    yield from context.wait(Phase.REVEAL, unless=lambda: _are_commitments_closed(context))
    yield context.send(update, tensors={tensors.digest: tensors})


def _get_newest_data_round(context: AttemptContext) -> int:
    return max(context.deal.height - (context.plan.lag_rounds or 0), 0)


def _are_commitments_closed(context: AttemptContext) -> bool:
    """Return whether no committee can still form a majority for a new commitment."""
    closed = context.inbox.commitment_lists.keys()
    return all(
        2 * len(closed & committee) > len(committee)
        for committee in context.deal.distinct_committees
    )
