"""Creates a run's keys, genesis and payout plan from the settings."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import astuple, replace

from bladenet.bootstrap.aggregators import select_client_indices
from bladenet.bootstrap.assessment import assess_participants
from bladenet.bootstrap.keyring import Keyring
from bladenet.bootstrap.payout_plan import PayoutPlan, create_payout_plan
from bladenet.chain.settlement import DeploymentArguments
from bladenet.consensus.genesis import ConsensusRules, Genesis
from bladenet.consensus.membership import Member, RoleCounts
from bladenet.errors import BadInput
from bladenet.incentives.parameters import PPM, Admission
from bladenet.models.task import Task, TaskMapper
from bladenet.primitives.signing import Domain, SigningKey, hash_words
from bladenet.primitives.tensors import Tensors
from bladenet.settings import FIRST_BUYER, Settings, to_wei


@dataclass(frozen=True)
class FederationSetup:
    """A run's genesis, initial model, keys and payout plan.

    `keys` and `payout_plan.estimates` are in the order of the task's participants.
    """

    genesis: Genesis
    model: Tensors
    keys: Sequence[SigningKey]
    buyers: dict[str, SigningKey]
    payout_plan: PayoutPlan
    domain: Domain

    def to_deployment_arguments(self) -> DeploymentArguments:
        """Return the arguments with which the first buyer deploys the contract."""
        genesis = self.genesis
        admissions = [member.offer for member in genesis.members]
        buyer, budget = self.buyers[FIRST_BUYER], self.payout_plan.budget
        keys = [key for key in self.keys if key.address in genesis.member_set.by_address]
        return DeploymentArguments(
            genesis.digest, genesis.model, genesis.terms, admissions, keys, buyer, budget
        )


def create_setup(
    settings: Settings,
    task: Task,
    run_all: TaskMapper,
    keyring: Keyring | None = None,
    confirmation_seconds: float = 0,
) -> FederationSetup:
    """Return a new setup for `task`. Without `keyring`, the keys derive from the seed."""
    if sum(bool(participant.samples) for participant in task.participants) < 2:
        raise BadInput("two peers need training rows: one to work and one to validate")
    # Validates the split into clients and aggregators before any training.
    select_client_indices(settings, task.participants)
    keyring = keyring or Keyring.from_settings(settings)
    keys = keyring.derive_peer_keys(len(task.participants))
    buyers = keyring.derive_buyer_keys(settings)
    names = Counter([*(participant.name for participant in task.participants), *buyers])
    if duplicate_names := [name for name, count in names.items() if count > 1]:
        raise BadInput(f"two peers or buyers are named '{duplicate_names[0]}'; rename one")
    model = Tensors(run_all("initial_weights", [(settings.seed,)])[0])
    assessed = assess_participants(settings, task, run_all, model)
    members = [
        Member(
            Admission(key.address),
            participant.name,
            to_wei(settings.stake),
            participant.samples,
            participant.classes,
            ppm,
        )
        for key, participant, ppm in zip(keys, task.participants, assessed, strict=True)
    ]
    genesis, payout_plan = create_genesis(settings, task, members, model, confirmation_seconds)
    return FederationSetup(genesis, model, keys, buyers, payout_plan, keyring.domain)


def create_genesis(
    settings: Settings,
    task: Task,
    members: Sequence[Member],
    model: Tensors,
    confirmation_seconds: float = 0,
) -> tuple[Genesis, PayoutPlan]:
    """Return the genesis and the payout plan for `members` and the initial `model`.

    `confirmation_seconds` is the time that the chain takes to confirm a transaction.
    """
    unstaked = {members[index].address for index in select_client_indices(settings, members)}
    role_counts = None if unstaked else _parse_role_counts(settings.roles, len(members))
    payout_plan = create_payout_plan(settings, role_counts, members, confirmation_seconds)
    priced_members = (
        replace(m, offer=p.admission) for m, p in zip(members, payout_plan.estimates, strict=True)
    )
    rules = ConsensusRules(
        seats=role_counts,
        committee=settings.committee,
        consensus=settings.consensus,
        difficulty=settings.difficulty,
        defence=settings.defence,
        threshold_ppm=round(settings.vote_threshold * PPM / 100),
        loss_margin=round(settings.loss_margin * PPM),
        veto_margin=round(settings.veto_margin * PPM),
        prune_below=round(settings.prune_below * PPM),
        proving_gain=round(settings.proving_gain * PPM),
        max_update_length=settings.max_update_length or task.max_update_length,
        max_cosine=settings.max_cosine or task.max_cosine,
        measure=settings.contribution,
        full_reward_gain=round(settings.full_reward_gain * PPM),
        published_portions=settings.fair.published,
    )
    sorted_members = sorted(priced_members, key=lambda member: member.address)
    staking = tuple(member for member in sorted_members if member.address not in unstaked)
    clients = tuple(
        replace(member, stake=0) for member in sorted_members if member.address in unstaked
    )
    seed = hash_words(settings.seed)
    genesis = Genesis(
        seed,
        model.digest,
        staking,
        rules,
        payout_plan.parameters,
        parties=clients,
        signed_cards=True,
    )
    return genesis, payout_plan


def restore_setup(
    settings: Settings, genesis: Genesis, model: Tensors, keyring: Keyring | None = None
) -> FederationSetup:
    """Rebuild the setup around the stored `genesis`.

    The genesis is not recomputed, since another machine might score the members differently.
    """
    keyring = keyring or Keyring.from_settings(settings)
    keys = keyring.derive_peer_keys(len(genesis.by_address))
    if {key.address for key in keys} != genesis.by_address.keys():
        raise BadInput("the ledger's members do not have the keys that run.json gives")
    members = [genesis.by_address[key.address] for key in keys]
    payout_plan = create_payout_plan(settings, genesis.rules.seats, members)
    return FederationSetup(
        genesis, model, keys, keyring.derive_buyer_keys(settings), payout_plan, keyring.domain
    )


def _parse_role_counts(roles: str | None, peer_count: int) -> RoleCounts | None:
    if roles is None:
        return RoleCounts.from_peer_count(peer_count)
    if roles.lower() == "random":
        return None
    counts = re.fullmatch(r"(\d{1,9})/(\d{1,9})/(\d{1,9})", roles)
    if not counts:
        raise BadInput(f"roles = {roles}: give workers/validators/miners, as in 5/3/2, or random")
    role_counts = RoleCounts(*map(int, counts.groups()))
    if sum(astuple(role_counts)) != peer_count or not all(astuple(role_counts)):
        raise BadInput(
            f"roles = {roles}: each must be 1 or more, and they must add up to {peer_count}"
        )
    return role_counts
