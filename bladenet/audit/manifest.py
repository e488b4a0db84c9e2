"""Checks the settings in a run's `run.json` against its genesis and its contract."""

from collections.abc import Iterator

from msgspec import UNSET

from bladenet.audit.findings import Finding
from bladenet.audit.report import AuditReport
from bladenet.bootstrap.keyring import derive_contract_address
from bladenet.consensus.genesis import Genesis
from bladenet.incentives.parameters import PPM
from bladenet.incentives.payout_rules import PAYOUT_RULES
from bladenet.primitives.signing import Domain, hash_words
from bladenet.settings import PATH_KEYS, Settings, to_wei
from bladenet.storage.run_directory import UNBOUND_SETTINGS, RunDirectory, hash_keys


def check_manifest(
    run_directory: RunDirectory, genesis: Genesis, domain: Domain, report: AuditReport
) -> None:
    """Add a finding for each setting that contradicts `genesis` or `domain`.

    Keys that neither the genesis nor an attestation covers are listed in `report.trusted`.
    """
    settings = run_directory.read_settings()
    comparisons = [
        *_iter_rule_comparisons(settings, genesis),
        *_iter_parameter_comparisons(settings, genesis),
    ]
    for key, recorded, expected in comparisons:
        if recorded != expected:
            _add_finding(report, f"'{key}' in run.json is not what the genesis holds")
    if settings.chain == "remote":
        has_right_chain = run_directory.is_remote()
    else:
        has_right_chain = derive_contract_address(settings) == domain.contract
    if not has_right_chain or (
        settings.chain in ("none", "remote") and run_directory.chain.exists()
    ):
        _add_finding(report, "'chain' or 'seed' in run.json does not match the run's contract")
    all_keys = hash_keys(run_directory.read_manifest()).keys()
    verified = {f"settings.{key}" for key, _, _ in comparisons}
    if genesis.run_settings is not UNSET:
        if genesis.run_settings != run_directory.hash_settings():
            _add_finding(
                report, "the settings in run.json do not match their digest in the genesis"
            )
        unbound = {f"settings.{key.partition('.')[0]}" for key in UNBOUND_SETTINGS}
        verified = {key for key in all_keys if key.startswith("settings.")} - unbound
    report.checked.append(f"{len(verified)} settings in run.json against the genesis")
    report.trusted.append(f"the paths in run.json, since data may move: {', '.join(PATH_KEYS)}")
    if not run_directory.attestation.exists():
        keys = (key.removeprefix("settings.") for key in all_keys if key not in verified)
        report.trusted.append(f"these keys of run.json, which nothing signs: {', '.join(keys)}")


def _add_finding(report: AuditReport, detail: str) -> None:
    report.findings.append(Finding(None, None, "WrongSettings", detail))


def _iter_rule_comparisons(
    settings: Settings, genesis: Genesis
) -> Iterator[tuple[str, object, object]]:
    """Yield each setting's name, its value in the units of the genesis, and the genesis' value."""
    rules = genesis.rules
    yield "seed", hash_words(settings.seed), genesis.seed
    yield "contribution", settings.contribution, rules.measure
    yield "threshold", round(settings.vote_threshold * PPM / 100), rules.threshold_ppm
    for key in ("committee", "consensus", "difficulty", "defence"):
        yield key, getattr(settings, key), getattr(rules, key)
    for key in ("loss_margin", "veto_margin", "prune_below", "proving_gain", "full_reward_gain"):
        yield key, round(getattr(settings, key) * PPM), getattr(rules, key)


def _iter_parameter_comparisons(
    settings: Settings, genesis: Genesis
) -> Iterator[tuple[str, object, object]]:
    """Like `_iter_rule_comparisons`, without solved prices, which vary between machines."""
    parameters = genesis.terms
    # Rules with the same contract formula and the same kinds of peer have the same genesis.
    matching_rules = [
        name
        for name, rule in PAYOUT_RULES.items()
        if (rule.contract_rule, rule.has_clients) == (parameters.rule, bool(genesis.parties))
    ]
    is_match = settings.incentive in matching_rules
    yield "incentive", is_match, True
    yield "rounds", settings.rounds, parameters.rounds
    yield "pause_seconds", settings.pause_seconds, parameters.min_interval_seconds
    yield "stake", to_wei(settings.stake), parameters.min_stake
    yield "validator_fee", to_wei(settings.validator_fee), parameters.validator_fee
    yield "miner_fee", to_wei(settings.miner_fee), parameters.miner_fee
    yield "fli", settings.fli == "capped", parameters.capped
    if is_match and settings.incentive == "fli":
        yield "worker_fee", to_wei(settings.worker_fee), parameters.worker_fee
        yield "reward", to_wei(settings.reward) * genesis.epoch.updates, parameters.pool
