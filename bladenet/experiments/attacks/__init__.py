"""Registry of the built-in attacks, and lookup of plug-in attacks."""

from collections.abc import Collection

from bladenet.errors import BadInput
from bladenet.experiments.attacks import free_riding, poisoning, protocol
from bladenet.experiments.attacks.base import Attack, Coalition, CraftedAttack
from bladenet.plugins import load_plugin, wrap_user_errors
from bladenet.roles.attempt_context import AttemptContext, RoleCoroutine

CEILING_ATTACK = "absent"


class AbsentAttack(Attack):
    """Oracle baseline: the hostile workers submit no updates."""

    def work(self, turn: AttemptContext, coalition: Coalition) -> RoleCoroutine:
        """Submit nothing."""
        yield from ()


ATTACKS: dict[str, Attack] = {
    "noise": poisoning.GaussianNoise(),
    "label-flip": poisoning.LabelFlip(),
    "sign-flip": poisoning.SignFlip(),
    "alie": CraftedAttack(poisoning.craft_alie),
    "ipm": CraftedAttack(poisoning.craft_ipm),
    "min-max": CraftedAttack(poisoning.craft_min_max),
    "fang": CraftedAttack(poisoning.craft_fang),
    "backdoor": poisoning.Backdoor(),
    "edge": poisoning.EdgeAttack(),
    "on-off": poisoning.OnOff(),
    "free-rider": free_riding.FreeRider(),
    "sleeper": free_riding.Sleeper(),
    "copier": free_riding.Copier(noise_ratio=0.1),
    "disguised-copier": free_riding.Copier(noise_ratio=1),
    "inflated-count": free_riding.InflatedCount(),
    "liar": protocol.Liar(),
    "flatterer": protocol.GainInflator(),
    "censor": protocol.Censor(),
    "equivocate": protocol.EquivocationAttack(),
    CEILING_ATTACK: AbsentAttack(),
}


def find_attack(name: str, allowed_plugins: Collection[object]) -> Attack:
    """Return the built-in attack `name`, or load it if `allowed_plugins` lists it.

    A plug-in is an `Attack` or a `CraftFunction`.
    """
    attack = ATTACKS.get(name) or load_plugin("attack", name, ATTACKS, allowed_plugins)
    if isinstance(attack, Attack):
        return attack
    if not callable(attack):
        raise BadInput(f"the attack {name} is neither a function nor an Attack")
    return CraftedAttack(wrap_user_errors(f"the attack {name} failed")(attack))
