from dataclasses import replace

import numpy as np
import pytest

from bladenet.data.exports.reading import read_records
from bladenet.data.exports.turbine_matching import match_turbine_names
from bladenet.data.records import UNLABELLED, SensorRecord, collect_notices
from bladenet.data.task19 import derive_task19_labels, detect_task19_alarms
from bladenet.errors import BadInput
from bladenet.models.loading import load_local_task
from bladenet.settings import Settings, parse_settings, upgrade_run_settings
from tests.data.samples import make_export, save_records, write_csv_file

SIGNALS = {"wind_speed": [5] * 8, "power": [300] * 8}  # From 00:00 to 01:10.
LOG = """Turbine;Start;End;Code;Message
T1;@00:00;@00:05;10;Wind low
T1;@00:20;@00:40;6200;Ice on the blades
T1;@01:00;@01:00;31;Service
T2;@00:00;@00:10;6200;Ice on the blades
"""


def read_label_string(directory, log, **options):
    """Return the labels of both turbines, one character per row."""
    for name in ("turbine_01", "turbine_02"):
        write_csv_file(directory / "farm" / f"{name}.csv", make_export(SIGNALS))
    for name, text in log.items() if isinstance(log, dict) else [("log.csv", log)]:
        write_csv_file(directory / "events" / name, text.replace("@", "2024-01-13 "))
    options.setdefault("events_until", "ongoing")
    records = read_records(directory / "farm", Settings(events=directory / "events", **options))
    return " ".join("".join("01?"[label] for label in record.labels) for record in records)


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("start,end\n@00:10,@00:30\n@00:20,@00:40\n", "01111000 01111000"),
        ("WTG,From,To,Comment\nWTG-2,@00:05,@00:25,camera\n", "00000000 01100000"),
        ("turbine,start,end\n1,@00:00,@00:10\n9,@00:00,@01:00\n", "11000000 ????????"),
        ("Beginn;Ende\n13.01.2024 00:50;\n", "00000??? 00000???"),
        ("startTime,Duration (min)\n@00:10,15\n", "01100000 01100000"),
        ("start,duration\n@00:10,00:15:00\n", "01100000 01100000"),
        ("start,end\n2024-01-12,2024-01-13\n", "11111111 11111111"),
        ("start,end\n@01:10+01:00,@01:20+01:00\n", "01100000 01100000"),
        ("Start date,Start time,End date,End time\n@,00:10,@,00:20\n", "01100000 01100000"),
        ("start,end,state\n@00:00,@00:10,normal\n@00:40,@00:50,icing\n", "00??11?? 00??11??"),
        ("start,end,state\n@00:00,@00:10,unknown\n@00:40,@00:50,Ice\n", "??001100 ??001100"),
        ("Date,From,To\n2024-01-12,23:00,00:10\n@,01:00,01:05\n", "11000010 11000010"),
        ("turbine,start,end\nT1,@00:00,@00:00\n,@01:10,@02:00\n", "10000001 00000000"),
        ("turbine,start,end\nT1,@00:00,@00:00\nAll,@01:10,@02:00\n", "10000001 00000001"),
        ("start,end\n45304.00694444,45304.01388889\n", "01100000 01100000"),
        ("start,end\n2023-09-13,2023-09-14\n", "00000000 00000000"),
        ("start,end\n2023-03-13,2023-03-14\n", "???????? ????????"),
        ("start,end\n", "00000000 00000000"),
        (
            {"T1.csv": "start,end\n@00:00,@00:00\n", "T2.csv": "start,end\n@01:10,@02:00\n"},
            "10000000 00000001",
        ),
    ],
)
def test_icing_periods_label_the_rows_that_they_cover(tmp_path, log, expected):
    assert read_label_string(tmp_path, log) == expected


def test_a_general_log_requires_icing_codes_and_lists_the_candidates(tmp_path):
    with pytest.raises(BadInput, match=r"icing_codes=.*6200 \(2x, Ice on the blades\); 10 \(1x"):
        read_label_string(tmp_path, LOG)
    with pytest.raises(BadInput, match="has no code '620'"):
        read_label_string(tmp_path, LOG, icing_codes="620")
    assert (
        read_label_string(tmp_path, LOG, icing_codes=6200, unknown_codes="service")
        == "001110?0 11000000"
    )


def test_in_a_log_without_ends_a_state_lasts_until_the_next_entry(tmp_path):
    log = "Time,Status\n@00:00,Run\n@00:20,Ice stop\n@00:40,Run\n@01:00,ICE stop.\n"
    assert read_label_string(tmp_path, log, icing_codes="ice stop").split()[0] == "001100??"


def test_an_alarm_lasts_from_the_entry_that_raises_it_to_the_one_that_clears_it(tmp_path):
    entries = ["00:10,14,Came", "00:15,7,Came", "00:30,14,Gone", "01:00,7,Gone", "01:10,14,Came"]
    log = "Time,Code,State\n" + "".join(f"@{entry}\n" for entry in entries)
    assert read_label_string(tmp_path, log, icing_codes=14).split()[0] == "0111000?"


def test_a_general_log_leaves_other_years_unlabelled(tmp_path):
    assert set(read_label_string(tmp_path, LOG.replace("@", "2022-01-13 "), icing_codes=6200)) == {
        "?",
        " ",
    }


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("start,end\n@01:00,@00:00\n", "ends before it starts"),
        ("turbine,start,end\nNorth,@00:00,@01:00\n", "names North, but the signals are of"),
        ("start,end\n01/02/2024 10:00,02/02/2024 10:00\n", "day or the month first"),
        ("start,end\n3,5\n", "only one of .* has dates and times"),
        ("turbine,start\nT1,@00:10\n", "add a column 'end'"),
        ("time,state\n@00:10,icing\n@00:50,icing\n", "add a column 'end'"),
        ("start,end\n2023-01-13 00:10,@00:20\n", "lasts 365 days"),
        ("start,duration (h)\n@00:10,9000\n", "lasts 375 days"),
        ("turbine,start,end\n,@00:00,@00:10\nT1,@00:30,@00:40\n", "blank in the first event"),
        ("turbine,start,end\nNorth 1,@00:00,@00:10\nSouth 1,@00:30,@00:40\n", "same names"),
        ("start,end\n@00:00,@00:10\n?,@00:30\n@00:50,@01:00\n", "row 2 has an end, but no start"),
        ("a,b\n1,2\n", "no column of start times"),
    ],
)
def test_an_invalid_event_log_is_rejected_with_its_cause(tmp_path, log, cause):
    with pytest.raises(BadInput, match=cause):
        read_label_string(tmp_path, log)


def test_a_status_column_labels_by_its_codes(tmp_path):
    file = write_csv_file(
        tmp_path / "t.csv", make_export(SIGNALS | {"Status": [0, 14, 14, 8, None, 2, 0, 0]})
    )
    (record,) = read_records(file, Settings(label="status", icing_codes=14, unknown_codes=8))
    assert record.labels.tolist() == [0, 1, 1, UNLABELLED, UNLABELLED, 0, 0, 0]


PERIODS = "turbine,start,end\nT1,@00:00,@00:10\nT2,@00:30,@00:40\n"


@pytest.mark.parametrize(
    ("log", "events_until", "expected"),
    [
        (PERIODS, None, "11000??? 00011???"),
        (PERIODS, "2024-01-13 01:00", "1100000? 0001100?"),
        (PERIODS, "2024-01-13T02:00+01:00", "1100000? 0001100?"),
        (PERIODS, "2024-01-13", "11000000 00011000"),
        (PERIODS, "2024-01-13 00:20", "110????? 00011???"),
        (PERIODS + "T1,2104-01-13 00:00,2104-01-13 01:00\n", None, "11000??? 00011???"),
        ("start,end\n", None, "???????? ????????"),
        ("start,end\n2023-03-13,2023-03-14\n", "2024-02-01", "00000000 00000000"),
        ("time,state\n@00:00,icing\n@00:20,normal\n", None, "110????? 110?????"),
        (
            {"T1.csv": "start,end\n@00:00,@00:00\n", "T2.csv": "start,end\n@00:50,@01:00\n"},
            None,
            "1000000? 0000011?",
        ),
    ],
)
def test_rows_after_the_end_of_the_whole_list_are_unlabelled(tmp_path, log, events_until, expected):
    assert read_label_string(tmp_path, log, events_until=events_until) == expected


def test_a_notice_counts_the_rows_newer_than_the_event_list(tmp_path):
    read_label_string(tmp_path, PERIODS)
    (notice,) = collect_notices(
        read_records(tmp_path / "farm", Settings(events=tmp_path / "events"))
    )
    assert notice.startswith("6 row(s) are unlabelled")
    assert "events_until=" in notice


def test_a_run_from_before_events_until_keeps_its_labels(tmp_path):
    log = "turbine,start,end\nT1,@00:00,@00:00\n,@00:20,@00:30\n"
    upgraded = upgrade_run_settings({"task": "icing", "events": "log.csv"})
    options = {key: upgraded[key] for key in ("events_until", "blank_turbine")}
    assert read_label_string(tmp_path, log, **options) == "10110000 00110000"
    current = Settings(events=tmp_path).model_dump(mode="json")
    assert upgrade_run_settings(current) == current
    assert upgrade_run_settings({"task": "icing", "events": None}).keys() == {"task", "events"}


@pytest.mark.parametrize("values", [{"events_until": "March"}, {"encoding": "hex"}])
def test_an_invalid_reader_setting_is_rejected(values):
    with pytest.raises(BadInput, match="expected"):
        parse_settings(values)


@pytest.mark.parametrize(
    "log",
    [
        "turbine,start,end\nT1,@00:00,@00:00\n,@00:20,@00:30\nT2,@01:00,@01:10\n",
        "start,end\nT01,\n@00:00,@00:00\n@00:20,@00:30\n\nT02,\n@01:00,@01:10\n",
        "start,end\nTurbine: 1\n@00:00,@00:00\n@00:20,@00:30\nTurbine: 2\n@01:00,@01:10\n",
        "T1\nstart,end\n@00:00,@00:00\n@00:20,@00:30\n\nT2\nstart,end\n@01:00,@01:10\n",
        "WTG,start,end\nT1,,\n,@00:00,@00:00\n,@00:20,@00:30\nT2,,\n,@01:00,@01:10\n",
        "Unit,start,end\nT1,,\n2,@00:00,@00:00\n3,@00:20,@00:30\nT2,,\n1,@01:00,@01:10\n",
        "WTG,start,end\nT1,2024-01-12 24:00,@00:00\nT1,@00:20,@00:30\nT2,@01:00,@24:00:00\n",
        "WTG,start,end\nT1,@00:00:00,@00:00:00:000\nT1,@00:19:59:999,@00:39:59:9\nT2,@01:00,@01:10",
        "WTG,start,end,note\nT1,@00:00,@00:00\nT1,@00:20,@00:30,seen\nT2,@01:00,@01:10",
        'WTG,start,end,note\nT1,@00:00,@00:00,"a\nT1,@00:20,@00:30,2"\nT2,@01:00,@01:10,"b\nc, d"',
    ],
)
def test_event_list_layouts_give_the_same_labels(tmp_path, log):
    assert read_label_string(tmp_path, log) == "10110000 00000011"


@pytest.mark.parametrize(
    "placeholder",
    [
        *("0000-00-00 00:00:00", "0", "--0 ::", "active", "1900-01-01 00:00", "9999-12-31 23:59"),
        *("01.01.1970 01:00:00", "00.00.0000 00:00", "12/30/1899", "00:00:00"),
    ],
)
def test_a_placeholder_end_time_leaves_the_event_open(tmp_path, placeholder):
    log = f"Start time,End time\n@00:10,{placeholder}\n@00:40,@00:50\n"
    assert read_label_string(tmp_path, log).split()[0] == "0???1100"


@pytest.mark.parametrize(("code", "expected"), [("14", "01100100"), ("14:12", "00000100")])
def test_icing_codes_match_the_main_status_or_main_and_sub_status(tmp_path, code, expected):
    entries = [("00:00", 0, 0), ("00:10", 14, 11), ("00:25", 21, 14), ("00:50", 14, 12)]
    rows = (f"@{time},{main},{sub},text,6.5\n" for time, main, sub in [*entries, ("00:55", 0, 0)])
    log = "Time,Main Status,Sub Status,Status Text,Wind speed\n" + "".join(rows)
    assert read_label_string(tmp_path, log, icing_codes=code).split()[0] == expected
    write_csv_file(tmp_path / "farm" / "status.csv", log.replace("@", "2024-01-13 "))
    assert len(read_records(tmp_path / "farm", Settings(), require_labels=False)) == 2


@pytest.mark.parametrize(
    ("listed", "records", "expected"),
    [
        (["North_01", "South_01"], ["North_01"], ["North_01", None]),
        (["A01", "B01"], ["A1", "A2"], ["A1", None]),
        (["South 1"], ["North_01"], [None]),
        (["South"], ["North"], [None]),
        (["T01", "South 1"], ["T01", "T02"], ["T01", None]),
        (["WTG 1", "South 1"], ["North 1"], [None, None]),
        (["Hill 1", "Hill 2"], ["T01", "turbine_2"], ["T01", "turbine_2"]),
        (["Hill WTG 1"], ["scada_Hill_01", "scada_Dale_01"], ["scada_Hill_01"]),
        (["7"], ["North 7", "South 7"], [None]),
        (["R80711"], ["winter"], ["winter"]),
    ],
)
def test_a_turbine_number_matches_only_within_one_site(listed, records, expected):
    assert list(match_turbine_names(listed, records).values()) == expected


def build_weather_record(*periods):
    """Return warm rows that give a curve, then `periods` of (rows, power fraction, °C)."""
    wind = np.tile([6, 8], 60)
    rows = [(speed, speed**3 * (1 + index % 7 / 100), 10) for index, speed in enumerate(wind)]
    rows += [
        (8, 530 * fraction, degrees) for count, fraction, degrees in periods for _ in range(count)
    ]
    seconds, unknown = 1.7e9 + 600.0 * np.arange(len(rows)), np.full(len(rows), -1, np.int8)
    return SensorRecord(
        "t", ("wind_speed", "power", "ambient_temp"), seconds, np.float32(rows), unknown
    )


@pytest.mark.parametrize(
    ("spells", "alarms", "hindsight"),
    [
        ([(4, 0.5, -2), (4, 1, -2)], "00111100", "11110000"),
        ([(2, 0.5, -2), (3, 1, -2)], "00000", "00000"),
        ([(5, 0.5, 2)], "00000", "00000"),
        ([(3, 0.5, 0), (2, 1, 0), (2, 0.5, 2)], "0011111", "1111111"),
    ],
    ids=["an event", "too short", "too warm", "a short recovery"],
)
def test_task19_alarms_and_labels_follow_duration_and_temperature(spells, alarms, hindsight):
    record = build_weather_record(*spells)
    for actual, expected in (
        (detect_task19_alarms(record), alarms),
        (derive_task19_labels(record), hindsight),
    ):
        assert "".join(map(str, actual.astype(int))) == "0" * 120 + expected


def test_weak_labels_are_named_in_the_source_and_need_warm_rows(tmp_path):
    record = build_weather_record((4, 0.5, -2), (4, 1, -2))
    settings = Settings(data=save_records(tmp_path, record), weak_labels=True)
    assert read_records(tmp_path, settings)[0].labels.sum() == 4
    assert "weak labels" in load_local_task(settings, "me").source
    with pytest.raises(BadInput, match="add warmer months"):
        derive_task19_labels(replace(record, values=record.values - np.float32([0, 0, 20])))
