"""A trained sensor model, with its preprocessing and its debounce rule."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from bladenet.alarms.debouncer import AlarmDebouncer, AlarmEvent, ScoredRows
from bladenet.alarms.prediction import Prediction, Results, build_results
from bladenet.data.channels import CORE_CHANNELS
from bladenet.data.conditions import Reason
from bladenet.data.conforming import conform_record
from bladenet.data.exports.reading import read_records
from bladenet.data.features import has_readings
from bladenet.data.preprocessing import PreprocessedRecord
from bladenet.data.records import SensorRecord
from bladenet.data.windows import Windows, estimate_step
from bladenet.errors import BadInput, BladenetError
from bladenet.models.sensor.card import SensorCard, decode_card
from bladenet.models.sensor.inference import calculate_margins, predict_logits
from bladenet.models.sensor.network import BladeNetwork
from bladenet.models.task import Weights
from bladenet.models.training import set_weights
from bladenet.settings import READER_KEYS, Settings, merge_settings, parse_settings
from bladenet.storage.model_directory import CARD_FILE, find_model_directory, read_model
from bladenet.tasks import get_task_spec


class Detector:
    """Scores sensor records with the network in `weights` and the settings in `card`."""

    def __init__(self, weights: Weights, card: SensorCard, digest: str = "") -> None:
        self.card, self.digest = card, digest
        self.network = BladeNetwork(card.inputs, card.head, card.attention).eval()
        set_weights(self.network, weights)

    @staticmethod
    def load(path: str | PathLike[str]) -> Detector:
        """Load the model in the run, node or model directory `path`."""
        directory = find_model_directory(Path(path))
        weights, card = read_model(directory)
        try:
            return Detector(weights, decode_card(card), card["digest"])
        except (msgspec.ValidationError, KeyError, ValueError) as error:
            raise BadInput(f"{directory / CARD_FILE} describes no sensor model: {error}") from error

    def predict(
        self, path: str | PathLike[str], failures: dict[str, str] | None = None, **reading: Any
    ) -> Results:
        """Score the file or directory `path`. `reading` holds settings such as `mapping` and
        `time_zone`.

        A `failures` dict gains the error of each unreadable turbine, and the others are scored.
        """
        records = self.read_records(path, failures, **reading)
        predictions = [self.score_record(record) for record in records]
        if all(prediction.blind.all() for prediction in predictions):
            self._require_signals(Path(path), records[0])
        return build_results(records, predictions)

    def read_records(
        self,
        path: str | PathLike[str],
        failures: dict[str, str] | None = None,
        **reader_settings: Any,
    ) -> list[SensorRecord]:
        """Read the non-empty records at `path`, at their source step, with the model's channels."""
        if unsupported_keys := reader_settings.keys() - {*READER_KEYS}:
            raise BadInput(
                f"'{min(unsupported_keys)}' is no setting for reading files; the model fixes it"
            )
        inherited = self.get_inherited_settings(path, reader_settings)
        # A later export may have fewer columns than the training's settings speak of.
        optional = {
            key
            for table in ("columns", "units")
            for key in inherited.get(table, ())
            if key not in reader_settings.get(table, ())
        }
        settings = self._build_settings(reader_settings | inherited)
        records = read_records(
            Path(path),
            settings,
            require_labels=False,
            keep_source_step=True,
            optional_keys=optional,
            failures=failures,
        )
        return list(filter(len, records))

    def get_inherited_settings(
        self, path: str | PathLike[str], reader_settings: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the reader settings that the files at `path` inherit, wholly or partly, from
        training.

        `reader_settings` overrides them entry by entry, and a mapping file replaces them all.
        """
        stored = (
            {} if "mapping" in reader_settings else self.card.recipe.get_settings_for(Path(path))
        )
        merged = merge_settings(stored, reader_settings)
        return {key: merged[key] for key in stored if merged[key] != reader_settings.get(key)}

    def score_record(
        self,
        record: SensorRecord,
        debouncer: AlarmDebouncer | None = None,
        checkpoints: dict[int, AlarmDebouncer] | None = None,
    ) -> Prediction:
        """Return the prediction for `record`.

        With a `debouncer`, only the rows after its latest are scored, and it advances.
        `checkpoints` is as in `AlarmDebouncer.process_rows`.
        """
        record, first_row = self.conform_to_model(record), 0
        if debouncer and debouncer.latest_s is not None:
            first_row = int(np.searchsorted(record.seconds, debouncer.latest_s, side="right"))
        preprocessed = self.card.preprocessing.preprocess_record(
            record, first_row - self.card.window
        )
        log_odds = self.compute_log_odds(
            Windows.from_record(record, preprocessed.inputs), first_row
        )
        alarm, events = self.debounce_rows(record, preprocessed, log_odds, debouncer, checkpoints)
        conditions = preprocessed.conditions[first_row:]
        sees_ice = log_odds > self.card.debounce.clear_level
        alarm_reasons = np.where(sees_ice, Reason.DETECTED, Reason.NOT_RECOVERED)
        reasons = np.where(alarm & (conditions.reasons == 0), alarm_reasons, conditions.reasons)
        return Prediction(
            record=record[first_row:] if first_row else record,
            probability=np.exp(-np.logaddexp(0, -log_odds)),
            alarm=alarm,
            reason_codes=reasons.astype(np.uint16),
            faults=preprocessed.faults[first_row:],
            blind=conditions.blind,
            events=events,
            calibration=preprocessed.calibration,
            opening_digest=preprocessed.opening_digest,
            expected_kw=None
            if preprocessed.expected_kw is None
            else preprocessed.expected_kw[first_row:],
            power_curve=preprocessed.power_curve,
        )

    def build_windows(self, record: SensorRecord) -> NDArray[np.float32]:
        """Return the input of the network and its ONNX export for `record`: (row, time, input)."""
        record = self.conform_to_model(record)
        windows = Windows.from_record(
            record, self.card.preprocessing.preprocess_record(record).inputs
        )
        return windows.build_batch(np.arange(len(record)), self.card.window)

    def conform_to_model(self, record: SensorRecord) -> SensorRecord:
        """Return `record` at the model's step and with its channels, without an incomplete last
        step.
        """
        steps = conform_record(record, self._build_settings({}))
        if len(steps) and steps.seconds[-1] > record.seconds[-1]:
            return steps[:-1]
        return steps

    def compute_log_odds(self, windows: Windows, first_row: int = 0) -> NDArray[np.float32]:
        """Return the log-odds of `windows` from `first_row` on, less the card's threshold."""
        rows = np.arange(first_row, len(windows.labels))
        logits = predict_logits(self.network, windows, rows, self.card.window)
        if not logits.isfinite().all():
            raise BladenetError("the model is broken: some of its answers are not numbers")
        return calculate_margins(logits) - np.float32(self.card.threshold)

    def debounce_rows(
        self,
        record: SensorRecord,
        preprocessed: PreprocessedRecord,
        log_odds: NDArray[np.float32],
        debouncer: AlarmDebouncer | None = None,
        checkpoints: dict[int, AlarmDebouncer] | None = None,
    ) -> tuple[NDArray[np.bool_], list[AlarmEvent]]:
        """Return the alarms and events of the last rows of `record`, given their `log_odds`."""
        rows, shortfall_kw = slice(len(record) - len(log_odds), None), None
        if preprocessed.expected_kw is not None and record.supports_energy_estimate:
            shortfall_kw = np.nan_to_num(
                preprocessed.expected_kw[rows] - record.get_channel("power")[rows]
            )
        scored_rows = ScoredRows(
            record.seconds[rows],
            estimate_step(record.seconds) or self.card.step_seconds,
            log_odds,
            preprocessed.conditions[rows],
            preprocessed.recovery_rows,
            shortfall_kw,
        )
        return (debouncer or AlarmDebouncer()).process_rows(
            self.card.debounce, scored_rows, checkpoints
        )

    def _build_settings(self, reader_settings: Mapping[str, Any]) -> Settings:
        card = self.card
        fixed = {"task": card.task, "channels": card.channels, "step_seconds": card.step_seconds}
        return parse_settings({**reader_settings, **fixed})

    def _require_signals(self, path: Path, record: SensorRecord) -> None:
        required_channels = (
            CORE_CHANNELS if get_task_spec(self.card.task).has_turbine_data else self.card.channels
        )
        if missing_channels := [
            name for name in required_channels if not has_readings(record, name)
        ]:
            raise BadInput(
                f"{path} has no readings of {', '.join(missing_channels)}, which the model "
                "needs; if a column holds them, name it with "
                f"--set columns.{missing_channels[0]}=NAME"
            )
