"""GANT's preconditions, checked before training: the owners' consent, or earlier scores."""

from collections.abc import Sequence

from bladenet.errors import BadInput
from bladenet.models.task import Participant, Task, TaskMapper
from bladenet.settings import Settings
from bladenet.settings.gant import ALL_OWNERS
from bladenet.storage.scoresheet import read_scores

MAX_NAMES_SHOWN = 8


def validate_gant_settings(settings: Settings, owners: Sequence[Participant]) -> None:
    """Raise `BadInput` if `settings.gant` conflicts with the run, or no `owners` consent."""
    gant = settings.gant
    if gant.consent and not gant.score:
        raise BadInput("gant.consent has no use without gant.score = true")
    if gant.scores_from and settings.contribution != "gant":
        raise BadInput("gant.scores_from has no use without contribution = gant")
    if not gant.score:
        return
    if settings.task_spec.data_kind != "class_images":
        raise BadInput("GANT generates images with classes, so gant.score needs --task classify")
    if settings.payout_rule.has_clients:
        raise BadInput(
            f"GANT publishes every peer's model, which {settings.incentive} must keep apart"
        )
    if not any(
        owners[peer_index].samples for peer_index in select_consenting_indices(settings, owners)
    ):
        raise BadInput(
            f"GANT needs {gant.samples} images of each owner who takes part, which every member "
            "and auditor can then see, and no owner with data has opted in. No image has left. "
            "Name those who agree in gant.consent, or give 'all' if the data are all yours; "
            f"the owners are {_format_names([owner.name for owner in owners])}"
        )


def select_consenting_indices(settings: Settings, owners: Sequence[Participant]) -> list[int]:
    """Return the indices of the only `owners` whose images may be shared."""
    names, consenting_names = [owner.name for owner in owners], set(settings.gant.consent)
    if consenting_names == {ALL_OWNERS} and ALL_OWNERS not in names:
        return list(range(len(names)))
    if unknown := consenting_names - set(names):
        raise BadInput(
            f"gant.consent: no owner is named '{min(unknown)}'; there are {_format_names(names)}"
        )
    return [peer_index for peer_index, name in enumerate(names) if name in consenting_names]


def read_earlier_scores(settings: Settings, task: Task, run_all: TaskMapper) -> list[int]:
    """Return each participant's score in ppm, by its name in the run `gant.scores_from`."""
    source = settings.gant.scores_from
    if source is None:
        raise BadInput(
            "contribution = gant pays by the scores of an earlier run, since they need its final "
            "model. First run with --set gant.score=true --set gant.consent=NAMES, "
            "and then give that run as --set gant.scores_from=RUN"
        )
    incentive, contribution_use = settings.incentive, settings.payout_rule.contribution_use
    if contribution_use is None:
        raise BadInput(
            f"{incentive} pays by no contribution measure; use --incentive compute or fli"
        )
    if contribution_use == "budget" and settings.budget is None:
        raise BadInput(f"under --incentive {incentive} the scores divide a budget; give --budget")
    member_scores = {
        member_score.name: member_score
        for member_score in read_scores(source).sheet.marks
        if member_score.data
    }
    data_owners = {
        peer_index: participant.name
        for peer_index, participant in enumerate(task.participants)
        if participant.samples
    }
    if unscored := [name for name in data_owners.values() if name not in member_scores]:
        raise BadInput(
            f"{source} has no score for {_format_names(unscored)}; score a run with them"
        )
    if settings.gant.same_data:
        digests = run_all("data_digest", [(peer_index, 1.0) for peer_index in data_owners])
        current_digests = zip(data_owners.values(), digests, strict=True)
        if changed := [
            name for name, digest in current_digests if digest != member_scores[name].data
        ]:
            raise BadInput(
                f"{source} scored other data than {_format_names(changed)} now hold. They change "
                "with classify.side and, if partitioned, with --seed and --peers. If these are the "
                "same owners, set gant.same_data = false"
            )
    scores = [
        member_scores[participant.name].score_ppm if participant.samples else 0
        for participant in task.participants
    ]
    if not any(scores):
        raise BadInput(f"every one of these peers scored 0 in {source}, so nobody has a share")
    return scores


def _format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_NAMES_SHOWN
    return ", ".join(names[:MAX_NAMES_SHOWN]) + f" and {omitted_count} more" * (omitted_count > 0)
