"""A validator fixes its commitment list, scores those updates on local data, and votes."""

import math
from collections.abc import Callable, Mapping
from typing import cast

from msgspec.structs import replace

from bladenet.consensus.aggregation import build_candidate_model, calculate_candidate_weight
from bladenet.consensus.allocation import rebase_update
from bladenet.consensus.genesis import ConsensusRules
from bladenet.consensus.messages import MAX_GAIN, Ballot, CommitmentList, Verdict, Vote
from bladenet.consensus.role_assignment import RoleAssignment
from bladenet.consensus.voting import Score, calculate_verdict
from bladenet.incentives.parameters import PPM
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address
from bladenet.roles.attempt_context import AttemptContext, Phase, RoleCoroutine, RoleSteps
from bladenet.roles.copy_detection import RecentUpdate, find_copiers
from bladenet.roles.effects import EvaluateModel

MIN_RELATIVE_LOSS_CHANGE = 1e-4  # An update that changes the loss by less counts as empty.

# Takes the valid updates by worker, and returns their votes.
UpdateEvaluator = Callable[[AttemptContext, Mapping[Address, Tensors]], RoleSteps[list[Vote]]]


def evaluate_updates(
    context: AttemptContext, updates: Mapping[Address, Tensors]
) -> RoleSteps[list[Vote]]:
    """Score `updates` on local data, check them for copies, and return one vote for each."""
    jobs_by_worker = {
        worker: create_evaluation_jobs(context, update, worker)
        for worker, update in updates.items()
    }
    yield from context.compute([job for jobs in jobs_by_worker.values() for job in jobs])
    copied = context.view.find_copiers(updates) | _find_duplicate_workers(context, updates)
    return [
        replace(
            create_vote_from_scores(context, worker, *(context.results[job] for job in jobs)),
            copied=worker in copied or _is_empty(*(context.results[job] for job in jobs[:2])),
        )
        for worker, jobs in jobs_by_worker.items()
    ]


def run_validator(
    context: AttemptContext, evaluate: UpdateEvaluator = evaluate_updates
) -> RoleCoroutine:
    """Send the commitment list, wait for its updates, and send a ballot on them.

    `evaluate` produces the votes on the valid updates.
    """
    pool, assigned = context.inbox, context.deal.assigned_to(context.me)
    yield from context.wait(
        Phase.COMMIT, unless=lambda: all(w in pool.commitments for w in assigned)
    )
    committed = CommitmentList(tuple(worker for worker in assigned if worker in pool.commitments))
    yield (commitment_list_send := context.send(committed, to=context.deal.workers))
    # After a restart the earlier list applies: a later commitment could be to a copy.
    listed_workers = cast(CommitmentList, commitment_list_send.message.payload).workers

    def list_revealed_workers() -> list[Address]:
        return [w for w in listed_workers if w in pool.commitments and w in pool.reveals]

    yield from context.wait(
        Phase.VOTE, unless=lambda: len(list_revealed_workers()) == len(listed_workers)
    )
    defects = {worker: _find_defect(context, worker) for worker in list_revealed_workers()}
    votes = [
        create_vote(context, worker, defect)
        for worker, defect in defects.items()
        if defect is not None
    ]
    valid_updates = {
        worker: pool.get_update(worker) for worker, defect in defects.items() if defect is None
    }
    votes += yield from evaluate(context, valid_updates)
    yield context.send(Ballot(tuple(sorted(votes, key=lambda vote: vote.worker))))


def create_evaluation_jobs(
    context: AttemptContext, update: Tensors, worker: Address | None = None
) -> list[EvaluateModel]:
    """Return jobs that score the worker's and the joint model before and after `update`.

    The two models differ only for a client.
    """
    worker_model = context.view.get_model(worker or context.me)
    full_job, weighted_job = create_candidate_jobs(
        worker_model, context.model, update, context.deal, context.rules
    )
    return [EvaluateModel(worker_model), full_job, EvaluateModel(context.model), weighted_job]


def create_candidate_jobs(
    worker_model: Tensors,
    joint_model: Tensors,
    update: Tensors,
    assignment: RoleAssignment,
    rules: ConsensusRules,
) -> list[EvaluateModel]:
    """Return jobs that score the two candidate models of `update`.

    They are `worker_model` plus the full update, and `joint_model` plus the update at the candidate
    weight.
    """
    full_model = build_candidate_model(worker_model, 1.0, update)
    weight = calculate_candidate_weight(assignment.seats)
    weighted_model = build_candidate_model(
        joint_model,
        weight,
        rebase_update(update, worker_model, joint_model),
        rules.max_update_length,
    )
    return [EvaluateModel(full_model), EvaluateModel(weighted_model)]


def calculate_verdict_and_gain(
    context: AttemptContext,
    worker_score: Score,
    full_score: Score,
    joint_score: Score,
    weighted_score: Score,
) -> tuple[Verdict, int]:
    """Return the verdict on `full_score`, and the gain of `weighted_score` in millionths.

    Their baselines are `worker_score` and `joint_score`.
    """
    if not (full_score.is_finite and weighted_score.is_finite):
        return Verdict.NON_FINITE, -MAX_GAIN
    # Any finite update improves on a model that cannot be scored.
    gain = (joint_score.loss - weighted_score.loss) * PPM if joint_score.is_finite else MAX_GAIN
    verdict = calculate_verdict(
        worker_score, full_score, context.rules.threshold_ppm, context.rules.loss_margin
    )
    return verdict, round(min(max(gain, -MAX_GAIN), MAX_GAIN))


def create_vote_from_scores(
    context: AttemptContext,
    worker: Address,
    worker_score: Score,
    full_score: Score,
    joint_score: Score,
    weighted_score: Score,
) -> Vote:
    """Return the vote on the update of `worker`, from the scores of its four evaluation jobs."""
    quality = full_score.quality if full_score.is_finite else 0.0
    return create_vote(
        context,
        worker,
        *calculate_verdict_and_gain(context, worker_score, full_score, joint_score, weighted_score),
        quality,
    )


def create_vote(
    context: AttemptContext,
    worker: Address,
    verdict: Verdict,
    gain: int = -MAX_GAIN,
    quality: float = 0.0,
) -> Vote:
    """Return a vote on the revealed update of `worker`, timed by its commitment's arrival."""
    tensors = context.inbox.reveals[worker].payload.tensors
    elapsed_ms = round(context.inbox.committed_ms[worker])
    return Vote(worker, tensors, verdict, gain, round(quality * PPM), elapsed_ms)


def _find_defect(context: AttemptContext, worker: Address) -> Verdict | None:
    pool = context.inbox
    if pool.reveals[worker].payload.to_commitment(worker) != pool.commitments[worker].payload:
        return Verdict.BROKEN_COMMITMENT
    return pool.invalid_updates.get(worker)


def _is_empty(worker_score: Score, full_score: Score) -> bool:
    """Return whether the update leaves the loss unchanged, which no verdict would reject."""
    return math.isclose(full_score.loss, worker_score.loss, rel_tol=MIN_RELATIVE_LOSS_CHANGE)


def _find_duplicate_workers(
    context: AttemptContext, updates: Mapping[Address, Tensors]
) -> set[Address]:
    """Return the workers in `updates` whose update matches another's in this round.

    Both committed before any reveal, so they must have colluded.
    """
    pool = context.inbox
    round_updates = [
        RecentUpdate(context.deal.height, frozenset({worker}), pool.get_update(worker))
        for worker in pool.commitments
        if worker in pool.reveals and _find_defect(context, worker) is None
    ]
    return find_copiers(updates, round_updates, context.rules.max_cosine)
