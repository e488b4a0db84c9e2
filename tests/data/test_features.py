from dataclasses import replace

import numpy as np
import pytest

from bladenet.data.features import INPUT_LIMIT, calibrate_series, calibrate_turbine
from bladenet.data.simulator import simulate_farm
from bladenet.errors import BadInput
from tests.data.samples import make_series, replace_channel

(TURBINE,) = simulate_farm(1, 40, seed=3)
CALIBRATIONS = pytest.mark.parametrize("calibrate", [calibrate_series, calibrate_turbine])


@CALIBRATIONS
def test_inputs_do_not_depend_on_later_rows(calibrate):
    calibration = calibrate(TURBINE[:500])
    early = calibration.build_inputs(TURBINE[:700])
    np.testing.assert_array_equal(early, calibration.build_inputs(TURBINE)[:700])


@CALIBRATIONS
def test_inputs_do_not_depend_on_the_unit_of_power(calibrate):
    in_watts = replace_channel(TURBINE, "power", 1000 * TURBINE.get_channel("power"))
    inputs = calibrate(in_watts).build_inputs(in_watts)
    np.testing.assert_allclose(inputs, calibrate(TURBINE).build_inputs(TURBINE), atol=1e-3)


@CALIBRATIONS
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [0, 1, 200])
@pytest.mark.parametrize("name", ["wind_speed", "power"])
@pytest.mark.parametrize("value", [np.nan, 7.0, 3e38])
def test_constant_or_empty_channels_and_short_records_give_bounded_inputs(
    calibrate, rows, name, value
):
    record = replace_channel(TURBINE[:rows], name, value)
    calibration = calibrate(record)
    for scored_record in (record, TURBINE[:50]):
        inputs = calibration.build_inputs(scored_record)
        assert (inputs.dtype, len(inputs)) == (np.float32, len(scored_record))
        assert not (np.abs(inputs) > INPUT_LIMIT).any()
        assert calibrate is calibrate_turbine or np.isfinite(inputs).all()


def test_ice_shows_as_a_power_residual_and_ambient_keeps_its_zero():
    inputs = calibrate_turbine(TURBINE).build_inputs(TURBINE)
    residual = inputs[:, len(TURBINE.channels)]
    assert np.median(residual[TURBINE.labels == 1]) < -0.5
    assert abs(np.median(residual[TURBINE.labels == 0])) < 0.1
    ambient = inputs[:, TURBINE.channels.index("ambient_temp")]
    np.testing.assert_array_equal(ambient < 0, TURBINE.get_channel("ambient_temp") < 0)


def test_an_autocorrelated_channel_gets_a_wider_scale_than_white_noise():
    record = replace_channel(make_series(rows=400), "heat", np.linspace(20, 21, 400))
    record = replace_channel(record, "flow", np.random.default_rng(0).normal(size=400))
    flow, heat = calibrate_series(record).scales / record.values.std(axis=0)
    assert flow == pytest.approx(1)
    assert heat > 10


def test_the_moving_average_restarts_at_a_gap():
    record = make_series()
    record = replace(record, seconds=record.seconds + 1000 * (record.seconds >= 150))
    calibration = calibrate_series(record)
    inputs = calibration.build_inputs(record)
    np.testing.assert_allclose(inputs[150:], calibration.build_inputs(record[150:]), atol=1e-6)
    np.testing.assert_allclose(inputs[99, 2:], inputs[36:100, :2].mean(axis=0), atol=1e-6)


def test_turbine_calibration_without_wind_speed_suggests_the_series_task():
    with pytest.raises(BadInput, match=r"no column 'wind_speed'.*--task series"):
        calibrate_turbine(make_series())
