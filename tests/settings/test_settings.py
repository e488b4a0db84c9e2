from decimal import Decimal

import pytest

from bladenet.errors import BadInput
from bladenet.settings import (
    Settings,
    apply_mapping_file,
    parse_settings,
    read_raw_settings,
    to_wei,
)


def load_settings(config=None, options=None, assignments=()):
    return parse_settings(read_raw_settings(config, options or {}, assignments))


def test_set_overrides_options_which_override_the_file(tmp_path):
    config = tmp_path / "run.toml"
    config.write_text('rounds = 1\nseed = 1\npeers = 4\ndata = "farm"\n[crowd]\nseconds = [1, 2]\n')
    settings = load_settings(
        config, {"rounds": 2, "seed": 2}, ["seed=3", "crowd.accuracy_cost=4,5"]
    )
    assert (settings.peers, settings.rounds, settings.seed) == (4, 2, 3)
    assert (settings.crowd.seconds, settings.crowd.accuracy_cost) == ((1, 2), (4, 5))
    assert settings.data == tmp_path / "farm"


def test_an_option_of_zero_still_overrides_the_file(tmp_path):
    (config := tmp_path / "run.toml").write_text("seed = 5")
    assert load_settings(config, {"seed": 0}).seed == 0


def test_ether_amounts_convert_to_wei_exactly():
    settings = load_settings(
        assignments=["budget=0.1", 'deposits=[{buyer="b", ether=0.3, after_round=2}]']
    )
    assert (to_wei(settings.budget), to_wei(settings.deposits[0].ether)) == (10**17, 3 * 10**17)
    assert to_wei(Decimal("999999.999999999999999999")) == 10**24 - 1


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ("rounds", "takes key=value"),
        ("rounds=0", "rounds = 0"),
        ("threshold=nan", "threshold = nan"),
        ("budget=1e-19", "decimal places"),
        ("crowd.second=1", "did you mean 'crowd.seconds'"),
        ("crowd.seconds=1,0", "crowd.seconds = 0"),
        ("deposits=[{after_round=1}]", "'deposits.ether' is missing"),
        ("images.classes=a,a", "images.classes = a,a: each class needs"),
        ("data=a\0b", "'data' holds a null character"),
        ("deposits=[", "not a TOML list"),
        ("deposits=" + "[" * 5000, "not a TOML list"),
    ],
    ids=lambda text: text[:30],
)
def test_the_error_for_an_invalid_value_names_its_key(assignment, cause):
    with pytest.raises(BadInput, match=cause):
        load_settings(assignments=[assignment])


def test_paths_in_a_config_file_are_relative_to_its_directory(tmp_path):
    (config := tmp_path / "run.toml").write_text('events = "~$ice.csv"\ngant.scores_from = "first"')
    settings = load_settings(config)
    assert (settings.events, settings.gant.scores_from) == (
        tmp_path / "~$ice.csv",
        tmp_path / "first",
    )


def test_explicit_settings_override_the_mapping_file_and_stay_unchanged(tmp_path):
    (mapping := tmp_path / "map.toml").write_text(
        'label = "ice"\ntime_zone = "UTC+1"\n[units]\npower = "MW"\nambient_temp = "K"'
    )
    assignments = [
        "time_zone=UTC+2",
        "units.power=kW",
        "incentive=model-fair",
        "contribution=influence",
    ]
    settings = apply_mapping_file(load_settings(None, {"mapping": mapping}, assignments))
    assert (settings.label, settings.time_zone, settings.contribution) == (
        "ice",
        "UTC+2",
        "influence",
    )
    assert dict(settings.units) == {"power": "kW", "ambient_temp": "K"}


def test_task_defaults_apply_except_to_the_published_defences_threshold():
    assert Settings(task="classify").vote_threshold == 30
    assert Settings(task="classify", threshold=5, steps=7).vote_threshold == 5
    assert Settings(task="classify", defence="published").vote_threshold == 1
