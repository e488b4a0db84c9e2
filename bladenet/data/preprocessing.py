"""Converts any machine's record into a trained model's inputs, without labels.

Apart from the calibration on the record's first rows, a row's inputs depend only on earlier rows.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, takewhile

import numpy as np
from msgspec import Struct, json
from numpy.typing import NDArray

from bladenet.data.baseline import (
    MAX_WIND_MS,
    calibrate_ice_free,
    count_day_rows,
    fit_baseline,
    is_scaled,
    select_reference_rows,
)
from bladenet.data.channels import CORE_CHANNELS
from bladenet.data.conditions import (
    RECOVERY_ROWS,
    Production,
    RowConditions,
    assess_series,
    assess_turbine,
    mark_uncalibrated,
    measure_age_seconds,
)
from bladenet.data.features import (
    CURVE_CHANNELS,
    BaselineCurve,
    Calibration,
    TurbineCalibration,
    WindCurve,
    calibrate_series,
    calibrate_turbine,
    fit_curve,
)
from bladenet.data.imputation import Imputer
from bladenet.data.records import SECONDS_PER_DAY, SensorRecord, format_piece_name
from bladenet.data.sensor_faults import (
    MIN_PRODUCING_FRACTION,
    ROW_STEP_SECONDS,
    check_sensors,
    find_last_rows,
)
from bladenet.data.task19 import WARM_C
from bladenet.data.windows import RowIndices

# In days' worth of rows, so that gaps do not count.
MIN_CALIBRATION_DAYS = 1  # A calibration on less raises no alarm.
TOO_FEW_ROWS_NOTE = "too few for an alarm"
OPENING_DAYS = 14  # Doubled until the calibration is known to be free of ice.
MAX_OPENING_DAYS = 224
STORED_DAYS = 28  # For so long, the calibration from training beats one on the record itself.
# Anemometers drift and air thickens in winter, and an old curve reads both as ice.
REFIT_DAYS = 3
RECENT_DAYS = 45
LONG_TERM_DAYS = 365
LONG_TERM_STRIDE = 7  # Every seventh row of the year is ample, and meets every time of day.
BASELINE_ROWS = 8000  # An even sample of the year.
# Recent curves that yield less than this share of the lasting ones, or scatter this many times as
# widely, were bent by weeks of ice or curtailment.
MIN_YIELD_RATIO = 0.9
MAX_SCATTER_RATIO = 1.5
OUTAGE_SECONDS = SECONDS_PER_DAY  # Without production.
MAX_SAME_TURBINE_RESIDUAL = (
    1.5  # A turbine's own median distance from its power curve is about 0.5.
)
SAME_TURBINE_CHECK_DAYS = 3  # Of producing rows that are compared.


@dataclass(frozen=True)
class PreprocessedRecord:
    """The model inputs of a record and its row conditions, with one entry per row."""

    inputs: NDArray[np.float32]
    conditions: RowConditions
    faults: NDArray[np.uint8]  # A `Fault` per row and channel.
    recovery_rows: int  # Of normal operation, to end an alarm.
    calibration: str  # In words.
    opening_digest: str  # It changes when later rows change the calibration of the first ones.
    expected_kw: NDArray[np.float32] | None = None
    power_curve: WindCurve | None = None  # The latest.


class SeriesPreprocessing(Struct, frozen=True, tag="series"):
    """Scales a generic series by the statistics of its first `opening_rows` rows."""

    opening_rows: int

    def is_compatible(self, channels: Sequence[str], input_count: int) -> bool:
        """Return whether `channels` produce `input_count` inputs."""
        return input_count == 2 * len(channels)

    def preprocess_record(self, record: SensorRecord, first_row: int = 0) -> PreprocessedRecord:
        """Return the inputs of all rows of `record`; `first_row` is ignored."""
        opening = record[: self.opening_rows]
        calibration, checks = calibrate_series(opening), check_sensors(record, is_turbine=False)
        return PreprocessedRecord(
            inputs=calibration.build_inputs(record),
            conditions=assess_series(record, checks),
            faults=checks.faults,
            recovery_rows=1,
            calibration=f"its first {len(opening):,} rows",
            opening_digest=_hash_calibration(calibration),
        )


class TurbinePreprocessing(Struct, frozen=True, tag="turbines"):
    """The stored `calibrations` of the training turbines, and the `imputer` for missing inputs."""

    calibrations: dict[str, TurbineCalibration]
    imputer: Imputer
    # False in format 1, whose networks were trained on calibrations that include stops and ice.
    ice_free_calibration: bool = False

    def is_compatible(self, channels: Sequence[str], input_count: int) -> bool:
        """Return whether `channels` and the stored calibrations produce `input_count` inputs."""
        curve_count = sum(not {*choices}.isdisjoint(channels) for choices in CURVE_CHANNELS)
        shapes = {
            (len(calibration.centres), len(calibration.curves))
            for calibration in self.calibrations.values()
        }
        return (
            {*CORE_CHANNELS} <= {*channels}
            and input_count == len(channels) + curve_count
            and shapes <= {(len(channels), curve_count)}
        )

    def preprocess_record(self, record: SensorRecord, first_row: int = 0) -> PreprocessedRecord:
        """Return the inputs of `record`. Rows before `first_row` are history, and may have zero
        inputs.
        """
        rows_per_day, checks, scaled = (
            count_day_rows(record),
            check_sensors(record),
            is_scaled(record),
        )
        masked = checks.mask_faults(record)
        stored = self._find_stored_calibration(record.name)
        if stored and not matches_power_curve(masked, stored.curves["power"]):
            stored = None
        if stored:
            opening, opening_rows = _add_stored_baseline(stored), STORED_DAYS * rows_per_day
        else:
            opening, opening_rows = self._calibrate_opening(record)
        source = _fill_ambient_temperature(masked if self.ice_free_calibration else record, record)
        inputs = np.zeros((len(record), len(opening.centres) + len(opening.curves)), np.float32)
        production, curve = Production.allocate(len(record)), opening.curves["power"]
        periods = [(slice(0, opening_rows), opening)] * (first_row < opening_rows)
        trained = opening if stored else None
        for period, calibration in chain(
            periods, self._iter_refit_periods(source, opening_rows, trained, first_row)
        ):
            part, curve = source[period], calibration.curves["power"]
            inputs[period] = calibration.build_inputs(part)
            if calibration.baseline and not scaled:
                production.compare_rows(masked, period, calibration.baseline, checks)
            else:
                production.expected_kw[period] = curve.interpolate_median(
                    part.get_channel("wind_speed")
                )
        if scaled:
            production.compare_scaled_rows(masked)
        self.imputer.fill_missing(inputs, record.channels)
        # A turbine that trained without a temperature taught the model to do without.
        needs_temperature = not stored or stored.scales[record.channels.index("ambient_temp")]
        conditions = assess_turbine(record, checks, production, bool(needs_temperature))
        description = (
            "from training" if stored else f"its first {min(opening_rows, len(record)):,} rows"
        )
        if not stored and len(record) < MIN_CALIBRATION_DAYS * rows_per_day:
            conditions, description = (
                mark_uncalibrated(conditions),
                f"{description}, {TOO_FEW_ROWS_NOTE}",
            )
        return PreprocessedRecord(
            inputs=inputs,
            conditions=conditions,
            faults=checks.faults,
            recovery_rows=RECOVERY_ROWS * rows_per_day // (SECONDS_PER_DAY // ROW_STEP_SECONDS),
            calibration=description + ", then its recent rows" * (len(record) > opening_rows),
            opening_digest="" if stored else _hash_calibration(opening),
            expected_kw=production.expected_kw,
            power_curve=curve,
        )

    def _calibrate_opening(self, record: SensorRecord) -> tuple[TurbineCalibration, int]:
        """Return the calibration of a new turbine's first rows, and their count."""
        rows_per_day = count_day_rows(record)
        row_count = OPENING_DAYS * rows_per_day
        while True:
            calibration = calibrate_ice_free(record[:row_count])
            baseline = calibration.baseline
            if not self.ice_free_calibration:
                return replace(calibrate_turbine(record[:row_count]), baseline=baseline), row_count
            is_final = row_count >= min(len(record), MAX_OPENING_DAYS * rows_per_day)
            if is_final or not baseline or baseline.is_verified:
                return calibration, row_count
            row_count *= 2

    def _iter_refit_periods(
        self,
        record: SensorRecord,
        opening_rows: int,
        stored: TurbineCalibration | None,
        first_row: int,
    ) -> Iterator[tuple[slice, TurbineCalibration]]:
        """Yield each period after the opening and from `first_row`, with a fit on earlier rows."""
        rows_per_day, active = count_day_rows(record), _find_active_rows(record)
        selects_rows = self.ice_free_calibration and not is_scaled(record)
        for start in range(opening_rows, len(record), REFIT_DAYS * rows_per_day):
            period = slice(start, start + REFIT_DAYS * rows_per_day)
            if period.stop <= first_row:
                continue
            past = active[: np.searchsorted(active, start)][-LONG_TERM_DAYS * rows_per_day :]
            trained = stored if len(past) < LONG_TERM_DAYS * rows_per_day else None
            baseline = trained and trained.baseline
            if not (baseline and baseline.is_verified):
                trained = None if selects_rows else trained
                sample = record[past[:: len(past) // BASELINE_ROWS + 1]]
                baseline = fit_baseline(sample, len(past) / rows_per_day)
            recent_rows, year = (
                record[past[-RECENT_DAYS * rows_per_day :]],
                record[past[::LONG_TERM_STRIDE]],
            )
            if selects_rows:
                recent_rows = select_reference_rows(recent_rows, baseline)
                year = select_reference_rows(year, baseline)
            calibration = calibrate_turbine(recent_rows)
            long_term_curve = trained.curves["power"] if trained else fit_curve(year, "power")
            is_too_short = selects_rows and len(recent_rows) < REFIT_DAYS * rows_per_day
            if is_too_short or not _is_healthy_curve(
                calibration.curves["power"], long_term_curve, year.get_channel("wind_speed")
            ):
                calibration = trained or calibrate_turbine(year)
            yield period, replace(calibration, baseline=baseline)

    def _find_stored_calibration(self, name: str) -> TurbineCalibration | None:
        """For a turbine that was split among peers, return the calibration of its latest piece."""
        if not name or name in self.calibrations:
            return self.calibrations.get(name)
        pieces = (self.calibrations.get(format_piece_name(name, number)) for number in count(1))
        return [None, *takewhile(bool, pieces)][-1]


Preprocessing = TurbinePreprocessing | SeriesPreprocessing


def matches_power_curve(record: SensorRecord, power_curve: WindCurve) -> bool:
    """Return whether `record` can be of the turbine with `power_curve`. Many farms have a T01.

    Ice explains any deficit in cold rows, so without warm rows only a surplus counts.
    """
    rows_per_day, power = count_day_rows(record), record.get_channel("power")
    residuals = power_curve.calculate_residuals(record.get_channel("wind_speed"), power)
    is_producing = np.isfinite(residuals) & (
        power > MIN_PRODUCING_FRACTION * max(power_curve.usual, default=0)
    )
    warm_residuals = residuals[is_producing & (record.get_channel("ambient_temp") > WARM_C)]
    if len(warm_residuals) >= MIN_CALIBRATION_DAYS * rows_per_day:
        distances = np.abs(warm_residuals[: SAME_TURBINE_CHECK_DAYS * rows_per_day])
    else:
        distances = residuals[is_producing][: OPENING_DAYS * rows_per_day].clip(0)
    return not len(distances) or bool(np.median(distances) < MAX_SAME_TURBINE_RESIDUAL)


def _add_stored_baseline(stored: TurbineCalibration) -> TurbineCalibration:
    """Format 1 has no baseline, so the power curve from training serves as one."""
    curve = stored.curves["power"]
    if stored.baseline or not curve.wind_ms:
        return stored
    return replace(
        stored, baseline=BaselineCurve(curve.wind_ms, curve.usual, curve.spread, MAX_WIND_MS)
    )


def _hash_calibration(calibration: Calibration) -> str:
    return hashlib.sha256(json.encode(calibration)).hexdigest()


def _find_active_rows(record: SensorRecord) -> RowIndices:
    """Exclude outages, from which a calibration would learn that standstill is normal."""
    power = record.get_channel("power")
    producing = power > MIN_PRODUCING_FRACTION * np.fmax.accumulate(power)
    return np.flatnonzero(measure_age_seconds(producing, record.seconds) <= OUTAGE_SECONDS)


def _is_healthy_curve(
    recent: WindCurve, long_term_curve: WindCurve, wind_ms: NDArray[np.float32]
) -> bool:
    wind_ms = np.sort(wind_ms)  # Interpolation is several times as quick in order.
    yields = [np.nansum(curve.interpolate_median(wind_ms)) for curve in (recent, long_term_curve)]
    scatters = [np.nansum(curve.interpolate_spread(wind_ms)) for curve in (recent, long_term_curve)]
    return not long_term_curve.wind_ms or bool(
        yields[0] >= MIN_YIELD_RATIO * yields[1] and scatters[0] <= MAX_SCATTER_RATIO * scatters[1]
    )


def _fill_ambient_temperature(masked: SensorRecord, raw: SensorRecord) -> SensorRecord:
    """Return `masked` with its last temperature in each blank, or that of `raw` if it is colder.

    The other channels are scaled for each turbine, so they cannot say whether it freezes.
    """
    index = masked.channels.index("ambient_temp")
    is_known = np.isfinite(masked.values[:, index])
    if is_known.all():
        return masked
    values = masked.values.copy()
    last_readings = values[find_last_rows(is_known).clip(0), index]
    values[:, index] = np.fmin(last_readings, raw.values[:, index])
    return replace(masked, values=values)
