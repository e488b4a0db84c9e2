"""Resolves the task, the defence and the attack that the settings name."""

from collections.abc import Collection

from bladenet.bootstrap.keyring import derive_peer_keys
from bladenet.consensus.role_assignment import derive_random_number
from bladenet.errors import BadInput
from bladenet.experiments.attacks import find_attack
from bladenet.experiments.attacks.base import Coalition
from bladenet.models.task import Task
from bladenet.primitives.signing import hash_words
from bladenet.primitives.tensors import Tensors
from bladenet.runner.backend import RunComponents
from bladenet.settings import Settings
from bladenet.strategies.loading import ReplayCheckedStrategy, find_defence


def resolve_components(
    settings: Settings, allowed_plugins: Collection[object] = (), task: Task | None = None
) -> RunComponents:
    """Return the run's components for `settings`, loading the task unless `task` is given.

    `allowed_plugins` holds the plug-ins that the user named in the current command.
    """
    scheme = find_defence(settings.defence, settings.attackers, allowed_plugins)
    attack = find_attack(settings.attack, allowed_plugins) if settings.attack else None
    if bool(attack) != bool(settings.attackers):
        raise BadInput("--attack and --attackers go together, as in --attack noise --attackers 0.4")
    if settings.attack == "backdoor" and not settings.task_spec.has_sensor_data:
        raise BadInput(
            "the backdoor's trigger is a sensor pattern, so it needs a sensor task, "
            f"not '{settings.task}'"
        )
    if task is None:
        from bladenet.models.loading import load_task  # Imports torch, which takes seconds.

        task = load_task(settings, allowed_plugins)
    if isinstance(scheme.defence, ReplayCheckedStrategy):
        scheme.defence.probe_function(Tensors(task.initial_weights(settings.seed)))
    if attack is None:
        return RunComponents(task, scheme.defence, scheme.conduct)
    coalition = _select_coalition(settings, len(task.participants))
    hostile_handlers = dict.fromkeys(coalition.places, attack.conduct(scheme.conduct, coalition))
    return RunComponents(
        attack.task(task, coalition), scheme.defence, scheme.conduct, hostile_handlers
    )


def _select_coalition(settings: Settings, peer_count: int) -> Coalition:
    """Select the hostile peers by the seed alone, so an attack and its ceiling share them."""
    count = round(settings.attackers * peer_count)
    if not count:
        raise BadInput(f"attackers = {settings.attackers} is none of {peer_count} peers")
    seed, keys = hash_words(settings.seed), derive_peer_keys(settings, peer_count)
    peer_indices = sorted(
        range(peer_count), key=lambda peer_index: derive_random_number(seed, "hostile", peer_index)
    )[:count]
    return Coalition(
        frozenset(peer_indices), frozenset(keys[peer_index].address for peer_index in peer_indices)
    )
