"""Scores the initial members before round 1, for the contribution measures that need it."""

from statistics import median_low

from bladenet.bootstrap.aggregators import select_client_indices
from bladenet.bootstrap.gant_requirements import read_earlier_scores, validate_gant_settings
from bladenet.bootstrap.standalone import train_standalone_models
from bladenet.incentives.parameters import PPM
from bladenet.models.task import Task, TaskMapper
from bladenet.primitives.tensors import Tensors
from bladenet.settings import Settings

STANDALONE_ROUNDS = 3


def assess_participants(
    settings: Settings, task: Task, run_all: TaskMapper, model: Tensors
) -> list[int]:
    """Return each participant's `assessed_ppm` under `settings.contribution`."""
    validate_gant_settings(settings, task.participants)
    if settings.contribution == "gant":
        return read_earlier_scores(settings, task, run_all)
    if settings.contribution == "standalone":
        return _calculate_standalone_scores(settings, task, run_all, model)
    return [0] * len(task.participants)


def _calculate_standalone_scores(
    settings: Settings, task: Task, run_all: TaskMapper, model: Tensors
) -> list[int]:
    """Train each participant alone, and return the best median score that others give it.

    Under model-fair pay only the clients train, and the aggregators score.
    """
    data_owners = [
        peer for peer, participant in enumerate(task.participants) if participant.samples
    ]
    clients, best = select_client_indices(settings, task.participants), [0] * len(task.participants)
    round_count = (
        settings.fair.standalone_turns or settings.rounds if clients else STANDALONE_ROUNDS
    )
    trainers = clients or data_owners
    for models in train_standalone_models(settings.seed, trainers, round_count, model, run_all):
        for peer, peer_model in zip(trainers, models, strict=True):
            position = data_owners.index(peer)
            others = [
                o
                for o in (*data_owners[position + 1 :], *data_owners[:position])
                if o not in clients
            ]
            scores = run_all(
                "score", [(other, peer_model) for other in others[: settings.committee]]
            )
            best[peer] = max(best[peer], round(median_low(score[0] for score in scores) * PPM))
    return best
