import json
import sys

import pytest

from bladenet.cli.main import main
from bladenet.settings import Settings
from tests.data.samples import make_export, write_csv_file

SIGNALS = {
    "[red]Wind speed": [4, 6, -9999, 8],
    "Power (MW)": [0.1, 0.2, 0.3, 0.6],
    "Outdoor temp": [-1, -2, -3, -2],
    "Ice detected": ["no", "yes", "", "no"],
    "Tower sway": [1, 2, 3, 4],
}


@pytest.fixture
def check(monkeypatch, capsys):
    def run_check(*arguments):
        monkeypatch.setattr(sys, "argv", ["bladenet", "data", "check", *map(str, arguments)])
        for process_wide in ("signal.signal", "gc.set_threshold", "atexit.register"):
            monkeypatch.setattr(process_wide, lambda *_: None)
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run_check


def test_data_check_reports_recognized_channels_and_dropped_rows(tmp_path, check):
    rows = make_export(SIGNALS)
    file = write_csv_file(tmp_path / "T1.csv", rows.vstack(rows[:1]))
    code, out, _ = check(file, "--json")
    report = json.loads(out)
    assert (code, report["rows"], report["step_seconds"], report["turbines"]) == (0, 5, 600, [])
    assert (report["start"], report["end"]) == ("2024-01-13T00:00:00", "2024-01-13T00:30:00")
    assert {
        name: (channel["column"], channel["mean"]) for name, channel in report["channels"].items()
    } == {
        "ambient_temp": ("Outdoor temp", -2),
        "power": ("Power (MW)", 300),
        "wind_speed": ("[red]Wind speed", 6),
    }
    _, out, _ = check(file)
    for fact in ("[red]Wind speed", "33.3% of known", "Dropped 1 row(s): repeats", "Tower sway"):
        assert fact in out


def test_data_check_lists_event_codes_and_fails_without_icing_codes(tmp_path, check):
    log = write_csv_file(
        tmp_path / "log.csv", "Time,Code,Message\n2024-01-13 10:00,61,Ice sensor\n"
    )
    code, out, error = check(log, "--json")
    assert (code, json.loads(out)["codes"]) == (
        2,
        [{"code": "61", "events": 1, "about": "Ice sensor"}],
    )
    assert "--set icing_codes=" in error
    code, out, _ = check(log, "--set", "icing_codes=61")
    assert (code, "1 mean icing" in out) == (0, True)


def test_data_check_rejects_a_table_without_scada_signals(tmp_path, check):
    code, _, error = check(write_csv_file(tmp_path / "prices.csv", "item,price\nbolt,3\n"))
    assert (code, "does not look like a turbine's SCADA signals" in error) == (2, True)


@pytest.mark.parametrize(
    ("shared", "options", "obstacles"),
    [
        ({}, [], []),
        ({}, ["--ignore", "ambient_temp"], ["'T1' has no ambient_temp"]),
        ({}, ["--ignore", "Ice detected"], ["no row has a label"]),
        (
            {"step_seconds": 60},
            [],
            ["'T1' has a row every 600 s, and the federation needs one every 60 s"],
        ),
    ],
)
def test_data_check_lists_the_obstacles_to_joining_a_federation(
    tmp_path, check, shared, options, obstacles
):
    federation_settings = Settings(
        channels="ambient_temp,pitch_angle,power,wind_speed", label="x", **shared
    )
    write_csv_file(
        tmp_path / "federation.json",
        json.dumps({"settings": federation_settings.model_dump(mode="json")}),
    )
    file = write_csv_file(tmp_path / "T1.csv", make_export(SIGNALS))
    code, out, _ = check(file, "--federation", tmp_path, "--json", *options)
    verdict = json.loads(out)["federation"]
    assert (code, verdict["obstacles"]) == (bool(obstacles), obstacles)
    assert "pitch_angle" in verdict["blank"]
