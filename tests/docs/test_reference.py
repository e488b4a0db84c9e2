import re

from typer.main import get_command

from bladenet.cli.main import app
from bladenet.node.config import NodeConfig
from bladenet.settings import Settings
from bladenet.settings.fields import SettingsTable
from scripts.build_reference import (
    OUTPUT_PATH,
    VARIABLES,
    build_reference,
    iter_commands,
    read_field_docstrings,
)
from tests.support.pages import ROOT


def test_the_reference_is_current():
    assert OUTPUT_PATH.read_text() == build_reference(), "run: python -m scripts.build_reference"


def test_every_setting_has_a_docstring():
    tables = {key: type(value) for key, value in Settings() if isinstance(value, SettingsTable)}
    assert Settings.model_fields.keys() - read_field_docstrings(Settings).keys() == tables.keys()
    for table in (*tables.values(), NodeConfig):
        assert read_field_docstrings(table).keys() == table.model_fields.keys()


def test_every_option_has_a_help_sentence_and_a_metavar():
    unclear = [
        f"{name} {parameter.opts[0]}"
        for name, command in iter_commands(get_command(app))
        for parameter in command.params
        if not re.fullmatch(r"(?!Default).+\.", parameter.help or "")
        or not (parameter.metavar or getattr(parameter, "is_flag", False))
    ]
    assert not unclear


def test_the_defaults_in_the_help_of_run_are_those_of_the_settings():
    options = get_command(app).commands["run"].params
    defaults = {key: value for key, value in Settings() if value not in (None, (), 0.0, "default")}
    stated = {
        parameter.name: re.search(r"Default: (\w+)[.,]", parameter.help) for parameter in options
    }
    checked = {
        key: default_match[1]
        for key, default_match in stated.items()
        if default_match and key in defaults
    }
    assert len(checked) > 8
    assert checked == {key: str(defaults[key]) for key in checked}


def test_every_environment_variable_is_listed():
    code = "".join(file.read_text() for file in ROOT.glob("bladenet/**/*.py"))
    assert {*re.findall(r'"((?:BLADENET_\w+|RAY_ADDRESS))"', code)} == VARIABLES.keys()
