"""No alarm ends without evidence, whatever happens to an iced turbine's sensors and feed."""

from dataclasses import replace

import numpy as np
import pytest

from bladenet.data.simulator import RATED_KW, simulate_farm
from tests.alarms.trained import UNSEEN_TURBINE, write_signals
from tests.data.samples import replace_channel

TRAINED = simulate_farm(1, 90, 0)[0]
HISTORY_ROWS, ICED_ROWS, TAIL_ROWS = 2200, 20, 300


def select_iced_rows(record):
    """Return rows with heavy simulated ice in frost, at partial load."""
    wind, power = record.get_channel("wind_speed"), record.get_channel("power")
    is_heavy = (wind > 7) & (wind < 10) & (power < 0.6 * RATED_KW * (wind / 12) ** 3)
    return np.flatnonzero(
        (record.labels == 1) & is_heavy & (record.get_channel("ambient_temp") < -1)
    )


def join_rows(record, rows):
    return replace(record[rows], seconds=record.seconds[0] + 600.0 * np.arange(len(rows)))


def set_rows(record, rows, **values):
    record = replace(record, values=record.values.copy())
    for channel, value in values.items():
        record.get_channel(channel)[rows] = value
    return record


def create_iced_record(rng, source=TRAINED):
    """Return a history, then rows that are all iced: the truth that the tests compare with."""
    iced = rng.choice(select_iced_rows(source), ICED_ROWS + TAIL_ROWS)
    return join_rows(source, np.append(np.arange(HISTORY_ROWS), iced))


def insert_fault(record, rng):
    start = HISTORY_ROWS + ICED_ROWS + int(rng.integers(TAIL_ROWS - 1))
    rows = slice(start, start + int(rng.choice([1, 3, 8, 40, 200])))
    channel = str(rng.choice(["wind_speed", "power", "ambient_temp", *record.channels]))
    column, noise = record.get_channel(channel), rng.normal(0, 1, len(record.seconds[rows]))
    stop = {"power": -5 + noise, "rotor_speed": 0, "generator_speed": 0, "pitch_angle": 88}
    faults = [
        stop,
        {channel: np.nan},
        {channel: 0},
        {channel: column[start]},
        {channel: rng.choice(column)},  # Stuck at a plausible value, such as a warm one.
        {"wind_speed": rng.uniform(5, 8)},  # Stuck where the iced power looks normal.
        {"wind_speed": np.abs(0.3 * noise)},
        {"wind_speed": 0.4 * record.get_channel("wind_speed")[rows]},
        {"power": rng.uniform(0, RATED_KW)},
        {"ambient_temp": rng.uniform(4, 30)},
        stop | {"ambient_temp": 25 + noise},
        dict(zip(record.channels, record.values[rng.integers(HISTORY_ROWS)], strict=True)),
    ]
    if (choice := int(rng.integers(len(faults) + 2))) < len(faults):
        return set_rows(record, rows, **faults[choice])
    gap_seconds = 600.0 * rng.choice([2, 10, 200, 5000])
    return replace(record, seconds=record.seconds + gap_seconds * (np.arange(len(record)) >= start))


@pytest.mark.parametrize("seed", range(40))
def test_no_alarm_ends_while_the_blades_are_iced(detector, tmp_path, seed):
    rng = np.random.default_rng(seed)
    record = create_iced_record(rng).copy_with_name(rng.choice([TRAINED.name, "new"]).item())
    for _ in range(rng.integers(1, 5)):
        record = insert_fault(record, rng)
    shuffled = record[rng.permutation(len(record))]
    rows = detector.predict(write_signals(tmp_path / "signals.parquet", shuffled)).rows
    assert rows["state"][HISTORY_ROWS + ICED_ROWS - 1 :].unique().to_list() == ["ice"]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"power": -5, "rotor_speed": 0, "pitch_angle": 88}, "stopped"),
        ({"wind_speed": np.nan}, "wind_speed_blank"),
        ({"wind_speed": 12}, "wind_speed_stuck"),
        ({"wind_speed": np.linspace(0, 0.9, 60)}, "wind_speed_implausible"),
        ({"power": np.nan}, "power_blank"),
        ({"power": 300}, "power_stuck"),
        ({"power": np.linspace(20_000, 21_000, 60)}, "power_implausible"),
        ({"ambient_temp": np.nan}, "ambient_temp_blank"),
        ({"ambient_temp": -3}, "ambient_temp_stuck"),
        ({"ambient_temp": np.linspace(30, 31, 60)}, "ambient_temp_implausible"),
    ],
)
def test_a_fault_is_reported_as_the_reason_and_is_never_clear(detector, values, reason):
    iced = create_iced_record(np.random.default_rng(0))
    assert detector.score_record(set_rows(iced, slice(-60, None), **values)).get_state() == (
        "ice",
        reason,
    )
    wind, ambient = TRAINED.get_channel("wind_speed"), TRAINED.get_channel("ambient_temp")
    is_cold_and_windy = (wind > 7) & (wind < 10) & (ambient < 0) & (ambient > -3)
    is_running = (TRAINED.labels == 0) & (np.abs(TRAINED.get_channel("pitch_angle")) < 1)
    ice_free = join_rows(TRAINED, np.flatnonzero(is_cold_and_windy & is_running)[:300])
    assert detector.score_record(ice_free).get_state() == ("clear", None)
    if reason != "stopped":  # A stop in frost may be taken for ice.
        faulty = set_rows(ice_free, slice(-60, None), **values)
        assert detector.score_record(faulty).get_state() == ("unknown", reason)


def test_normal_production_or_a_thaw_ends_an_alarm(detector):
    iced, tail = create_iced_record(np.random.default_rng(0)), slice(-30, None)
    wind = TRAINED.get_channel("wind_speed")
    warm_rows = np.flatnonzero((wind > 7) & (TRAINED.get_channel("ambient_temp") > 3))[:30]
    normal = dict(zip(TRAINED.channels, TRAINED.values[warm_rows].T, strict=True))
    stop = {"power": -5, "rotor_speed": 0, "generator_speed": 0, "pitch_angle": 88}
    for values, expected in (
        (normal | {"ambient_temp": np.linspace(-2, -1, 30)}, ("clear", None)),
        (stop | {"ambient_temp": np.linspace(3.5, 8, 30)}, ("clear", None)),
        (stop | {"ambient_temp": np.linspace(-3, 4, 30)}, ("ice", "stopped")),
    ):
        assert detector.score_record(set_rows(iced, tail, **values)).get_state() == expected


@pytest.mark.parametrize("day_count", [2, 4, 20])
def test_an_icing_storm_never_becomes_a_new_turbines_baseline(detector, day_count):
    rows = np.random.default_rng(0).choice(select_iced_rows(TRAINED), 144 * day_count)
    storm = join_rows(TRAINED, rows)
    assert detector.score_record(storm).alarm[ICED_ROWS:].all()
    assert detector.score_record(storm.copy_with_name("new")).reason_codes.all()


def test_a_faulty_optional_sensor_is_reported_and_imputed(detector):
    stuck = set_rows(UNSEEN_TURBINE, slice(2500, None), current=100)
    prediction, healthy = detector.score_record(stuck), detector.score_record(UNSEEN_TURBINE)
    assert prediction.get_sensor_faults() == {"current": "stuck"}
    assert not healthy.count_sensor_faults()
    assert np.mean(prediction.alarm == healthy.alarm) > 0.99


def test_coarse_and_hourly_readings_are_no_fault(detector):
    ambient, rows = UNSEEN_TURBINE.get_channel("ambient_temp"), np.arange(len(UNSEEN_TURBINE))
    coarse = replace_channel(
        UNSEEN_TURBINE, "wind_speed", (2 * UNSEEN_TURBINE.get_channel("wind_speed")).round() / 2
    )
    for readings in (ambient.round(), ambient[rows // 6 * 6], np.where(rows % 6, np.nan, ambient)):
        faults = detector.score_record(replace_channel(coarse, "ambient_temp", readings)).faults
        assert faults.any(axis=1).mean() < 0.005


def test_lost_energy_of_a_record_that_opens_with_icing_stops(detector):
    """A stop in the first days must not become the baseline against which it is measured."""
    iced = create_iced_record(np.random.default_rng(0))[HISTORY_ROWS:]
    opening = join_rows(iced, np.arange(2100) % len(iced))
    stopped = set_rows(opening, slice(ICED_ROWS, None), power=-5, rotor_speed=0, pitch_angle=88)
    values = np.concatenate([stopped.values, TRAINED.values[:3000]])
    record = replace(join_rows(TRAINED, np.arange(len(values))), values=values, name="new")
    wind = stopped.get_channel("wind_speed")
    is_warm = (TRAINED.get_channel("ambient_temp") > 3) & (TRAINED.get_channel("power") > 50)
    is_warm &= np.abs(TRAINED.get_channel("wind_speed") - 8.5) < 1.5
    fit = np.polyfit(
        *(np.float64(TRAINED.get_channel(name)[is_warm]) for name in ("wind_speed", "power")), 2
    )
    expected_kwh = np.polyval(fit, wind).sum() / 6
    assert detector.score_record(record).events[0].lost_kwh == pytest.approx(expected_kwh, rel=0.1)
