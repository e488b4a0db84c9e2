"""No output of any command replaces an input. The commands are read from the application."""

import json
from pathlib import Path
from typing import get_type_hints

import pytest
import typer
from typer.testing import CliRunner

from bladenet.cli.main import app
from bladenet.cli.outputs import guard_commands, is_output_parameter
from bladenet.errors import BadInput
from bladenet.storage.files import open_user_output
from bladenet.storage.output_guard import InputPath, protect_inputs

# A new path parameter fails `test_every_path_parameter_is_classified` until it is listed here or
# named as an output.
INPUT_PARAMETERS = {
    *("run", "file", "path", "config", "data", "test", "events", "mapping", "keystore", "model"),
    *("reuse", "federation", "applications", "application", "scores"),
}
EXPORT = "time,probability,wind_speed\n1,0.5,7\n"
PREDICTIONS = "time,probability,alarm,state,reason\n1,0.5,0,clear,\n"


def walk_commands(command, words=()):
    if subcommands := getattr(command, "commands", None):
        for name, subcommand in subcommands.items():
            yield from walk_commands(subcommand, (*words, name))
    else:
        yield words, command


def get_path_parameters(command):
    types = get_type_hints(command.callback)
    return [item for item in command.params if "pathlib.Path" in repr(types.get(item.name))]


COMMANDS = dict(walk_commands(typer.main.get_command(app)))
PARAMETER_PAIRS = [
    (words, output.name, source.name)
    for words, command in COMMANDS.items()
    for output in get_path_parameters(command)
    for source in get_path_parameters(command)
    if is_output_parameter(output.name) and not is_output_parameter(source.name)
]


def invoke_command(words, **paths):
    """Required parameters that are not in `paths` get a value that names no file."""
    arguments = list(words)
    for parameter in COMMANDS[words].params:
        if parameter.name in paths or parameter.required:
            option = parameter.opts[:1] if parameter.param_type_name == "option" else []
            arguments += [*option, str(paths.get(parameter.name, f"missing-{parameter.name}"))]
    CliRunner().invoke(app, arguments, catch_exceptions=False)


def write_files(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def write_output(path, *inputs):
    with (
        protect_inputs(InputPath(Path(name)) for name in inputs),
        open_user_output(Path(path)) as file,
    ):
        file.write(b"output")


@pytest.fixture(autouse=True)
def result_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"data": str(tmp_path / "data"), "mapping": str(tmp_path / "mapping.toml")}
    write_files(
        {
            "node/node.toml": '[reading]\ndata = "../exports"\nevents = "../icing.csv"\n',
            "run/run.json": json.dumps({"settings": settings}),
            "mapping.toml": 'events = "mapped.csv"',
            **dict.fromkeys(("exports/2024/T1.csv", "data/T1.csv", "archive.csv"), EXPORT),
            **dict.fromkeys(("icing.csv", "mapped.csv", "data/earlier.csv"), PREDICTIONS),
            **dict.fromkeys(("node/keystore.json", "node/model/card.json"), "{}"),
            **dict.fromkeys(("model/card.json", "model/model.safetensors"), "{}"),
            **dict.fromkeys(("federation/federation.json", "run/ledger.sqlite"), "{}"),
            **dict.fromkeys(("sweep/results.json", "sweep/cells/a.json", "sweep/runs.csv"), "{}"),
        }
    )
    Path("exports/T2.csv").symlink_to("../archive.csv")
    Path("exports/loop").symlink_to(".")


def test_every_path_parameter_is_classified():
    names = {item.name for command in COMMANDS.values() for item in get_path_parameters(command)}
    assert {name for name in names if not is_output_parameter(name)} == INPUT_PARAMETERS
    assert {"predict", "export", "report", "federation"} <= {
        words[0] for words, *_ in PARAMETER_PAIRS
    }


@pytest.mark.parametrize(("words", "output", "source"), PARAMETER_PAIRS)
def test_a_command_rejects_each_input_as_each_output(words, output, source):
    Path("link.csv").hardlink_to("archive.csv")
    for output_path, input_path in (
        ("link.csv", "archive.csv"),
        ("exports/2024/T1.csv", "node"),
        ("data", "data/T1.csv"),
    ):
        with pytest.raises(BadInput, match="is part of the"):
            invoke_command(words, **{output: output_path, source: input_path})


def test_a_file_named_by_a_setting_is_an_input():
    with pytest.raises(BadInput, match="is part of the"):
        invoke_command(("predict",), out="icing.csv", assignments="events=icing.csv")


def test_an_output_that_a_command_names_itself_is_checked():
    new_app = typer.Typer()

    @new_app.command()
    def convert(source: Path):
        with open_user_output(source.with_suffix(".csv")) as file:
            file.write(b"output")

    guard_commands(new_app)
    with pytest.raises(BadInput, match="is part of the"):
        CliRunner().invoke(new_app, ["archive.csv"], catch_exceptions=False)


@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        *(("node", name) for name in ("exports/2024/T1.csv", "archive.csv", "icing.csv")),
        *(("run", name) for name in ("data/T1.csv", "mapping.toml", "mapped.csv")),
        ("node", "node/keystore.json"),
        ("node/model", "exports/../exports/2024/T1.csv"),
        ("run", "run/ledger.sqlite"),
        ("model", "model/card.json"),
        ("federation", "federation/federation.json"),
        ("sweep", "sweep/runs.csv"),
        ("data", "data/T1.csv"),
    ],
)
def test_a_directory_protects_its_files_and_the_data_that_it_names(source, target, link):
    content = Path(target).read_bytes()
    if link:
        link(Path("out.csv"), Path(target))
    with pytest.raises(BadInput, match="is part of the"):
        write_output("out.csv" if link else target, source)
    assert Path(target).read_bytes() == content


def test_alarm_events_that_serve_as_an_event_list_are_an_input():
    events = "turbine,start,end,hours,peak_probability,lost_kwh\n"
    write_files({"labels/events.csv": events, "data/events.csv": events})
    write_files(
        {"run/run.json": json.dumps({"settings": {"data": "../data", "events": "../labels"}})}
    )
    write_output("data/events.csv", "run")
    with pytest.raises(BadInput, match="is part of the run's data"):
        write_output("labels/events.csv", "run")


def test_a_result_directory_is_protected_without_being_an_input():
    with pytest.raises(BadInput, match="is part of the"):
        write_output("node/keystore.json")


@pytest.mark.parametrize("path", ["data/earlier.csv", "data/new.csv", "run/new.csv", "archive.csv"])
def test_earlier_outputs_new_files_and_unrelated_files_are_written(path):
    write_output(path, "run")
    assert Path(path).read_bytes() == b"output"


def test_a_sweep_inside_its_data_directory_can_be_continued():
    with protect_inputs([InputPath(Path()), InputPath(Path("sweep"))]) as guard:
        guard.check_directory(Path("sweep"))
        with pytest.raises(BadInput, match="is part of the"):
            guard.check_directory(Path("data"))
