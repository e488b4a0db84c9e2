"""Every attack and defence through the real protocol, on the toy task."""

import pytest

from bladenet.audit.run import audit_run
from bladenet.consensus.voting import UpdateStatus
from bladenet.errors import BadInput
from bladenet.experiments.attacks import ATTACKS
from bladenet.storage.run_directory import RunDirectory
from bladenet.strategies import STRATEGIES
from tests.support.federation import ToyFederation
from tests.support.runs import run_toy_task
from tests.support.toy import ToyTask, calculate_accuracy

SENSOR_ONLY_ATTACKS = {"backdoor"}


class WideToyTask(ToyTask):
    """Enough features that honest updates differ, as those of a network do."""

    features = 120
    max_cosine = 0.95


def run_under_attack(attack, attacker_fraction=0.4, rounds=12, **settings):
    federation = ToyFederation(
        attack=attack, attackers=attacker_fraction, rounds=rounds, **settings
    )
    federation.run_rounds(rounds)
    return federation


def get_hostile_decisions(federation):
    return [
        decision
        for peer_index in federation.hostile
        for decision in federation.get_decisions_for(peer_index)
    ]


@pytest.mark.parametrize("attack", sorted(ATTACKS.keys() - SENSOR_ONLY_ATTACKS))
def test_default_defence_keeps_accuracy_and_suspends_no_honest_peer(attack):
    federation = run_under_attack(attack)
    assert calculate_accuracy(federation.model) > 0.93
    honest = (
        a
        for peer_index, a in enumerate(federation.addresses)
        if peer_index not in federation.hostile
    )
    assert not any(federation.ledger.reputations[address].suspended_through for address in honest)


@pytest.mark.parametrize("attack", ["noise", "label-flip", "sign-flip"])
def test_crude_poisoning_leaves_the_ceiling_model_but_breaks_plain_averaging(attack):
    task = WideToyTask([2000] * 10)
    assert (
        run_under_attack(attack, 0.8, task=task).model.digest
        == run_under_attack("absent", 0.8, task=task).model.digest
    )
    assert calculate_accuracy(run_under_attack(attack, 0.8, task=task, defence="none").model) < 0.8


@pytest.mark.parametrize("defence", sorted(STRATEGIES.keys() - {"none"}))
def test_each_defence_withstands_one_noisy_peer(defence):
    assert calculate_accuracy(run_under_attack("noise", 0.1, defence=defence).model) > 0.95


@pytest.mark.parametrize("defence", ["default", "published", "fltrust"])
def test_data_based_defences_withstand_a_hostile_majority(defence):
    assert (
        calculate_accuracy(run_under_attack("label-flip", 0.8, rounds=20, defence=defence).model)
        > 0.9
    )


@pytest.mark.parametrize("defence", ["median", "trimmed-mean", "multi-krum"])
def test_hostile_majority_defeats_the_robust_aggregators(defence):
    assert calculate_accuracy(run_under_attack("label-flip", 0.8, defence=defence).model) < 0.2


def test_edge_attack_passes_the_vote_with_less_gain_than_honest_updates():
    federation = run_under_attack("edge", rounds=4)
    hostile = get_hostile_decisions(federation)
    assert all(decision.fate is not UpdateStatus.REJECTED for decision in hostile)
    gains = [[v.gain for v in r.votes.values()] for r in federation.decisions if r not in hostile]
    assert max(v.gain for decision in hostile for v in decision.votes.values()) < min(
        map(min, gains)
    )


def test_on_off_attack_avoids_suspension():
    federation = run_under_attack("on-off", 0.1, rounds=20)
    rejected = [
        decision.fate is UpdateStatus.REJECTED for decision in get_hostile_decisions(federation)
    ]
    assert rejected[:2] == [False, True]
    assert not any(
        reputation.suspended_through for reputation in federation.ledger.reputations.values()
    )


def test_censors_cannot_finalise_a_block_without_the_honest_updates():
    federation = run_under_attack("censor")
    assert all(len(block.body.updates) == 5 for block in federation.blocks)


def test_equivocation_yields_a_broken_commitment_verdict():
    verdicts = {
        vote.verdict.name
        for r in run_under_attack("equivocate").decisions
        for vote in r.votes.values()
    }
    assert "BROKEN_COMMITMENT" in verdicts


def calculate_pay_ratio(summary):
    return int(summary["pay"]["hostile_mean_wei"]) / int(summary["pay"]["honest_mean_wei"])


@pytest.mark.parametrize("attack", ["noise", "label-flip", "sign-flip", "ipm", "copier", "liar"])
def test_attackers_earn_under_a_tenth_of_honest_pay(tmp_path, attack):
    summary = run_toy_task(
        tmp_path, WideToyTask([2000] * 10), attack=attack, attackers=0.2, rounds=20
    )
    assert calculate_pay_ratio(summary) < 0.1


@pytest.mark.parametrize("attack", ["inflated-count", "on-off", "flatterer"])
def test_pay_attacks_earn_no_more_than_honest_behaviour(tmp_path, attack):
    task = WideToyTask([2000] * 10)
    honest = run_toy_task(tmp_path / "honest", task, rounds=20)["members"]
    cheating = run_toy_task(tmp_path / "cheating", task, attack=attack, attackers=0.2, rounds=20)
    pays = [
        (int(cheat["update_pay_wei"]), int(fair["update_pay_wei"]))
        for cheat, fair in zip(cheating["members"], honest, strict=True)
        if cheat["hostile"]
    ]
    assert len(pays) == 2
    assert all(cheat <= fair for cheat, fair in pays)


@pytest.mark.parametrize("defence", STRATEGIES)
def test_a_run_under_any_defence_passes_the_audit(tmp_path, defence):
    run_toy_task(tmp_path, defence=defence, attack="alie", attackers=0.4, rounds=3)
    assert audit_run(RunDirectory(tmp_path)).findings == []


def aggregate_by_minimum(updates, samples):
    return updates.min(axis=0)


def raise_attribute_error(updates, _):
    return updates.no_such_thing


@pytest.mark.parametrize(("kind", "more"), [("attack", {"attackers": 0.4}), ("defence", {})])
def test_a_failure_in_a_users_function_names_its_line(tmp_path, kind, more):
    with pytest.raises(BadInput, match=rf"the {kind} .* failed: AttributeError.*py, line \d+"):
        run_toy_task(
            tmp_path, **{kind: "tests.experiments.test_attacks:raise_attribute_error"}, **more
        )


def test_audit_imports_no_plugin_named_only_by_the_run_directory(tmp_path):
    name = "tests.experiments.test_attacks:aggregate_by_minimum"
    run_toy_task(tmp_path, defence=name, rounds=2)
    with pytest.raises(BadInput, match=f"pass --defence {name}"):
        audit_run(RunDirectory(tmp_path))
    assert audit_run(RunDirectory(tmp_path), allowed_plugins=[name]).findings == []


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"attack": "nois", "attackers": 0.4}, "no attack is called 'nois'; choose from noise"),
        ({"attack": "noise"}, "go together"),
        ({"attackers": 0.4}, "go together"),
        ({"attack": "noise", "attackers": 0.01}, "none of 10 peers"),
        ({"defence": "nowhere:thing"}, "cannot load the defence nowhere:thing"),
        ({"defence": "math:pi"}, "neither a function nor"),
    ],
)
def test_invalid_plugin_name_or_attacker_fraction_is_rejected(tmp_path, settings, cause):
    with pytest.raises(BadInput, match=cause):
        run_toy_task(tmp_path / "run", **settings)
    assert not any(tmp_path.iterdir())
