"""Debounces one machine's log-odds into alarms, a row at a time.

An alarm ends only on evidence: rows of normal operation in which the model sees no ice, or a thaw.
"""

import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from bladenet.data.conditions import RowConditions
from bladenet.data.records import SECONDS_PER_DAY
from bladenet.data.windows import GAP_STEPS
from bladenet.models.sensor.card import DebounceConfig

# Many exports leave out calm hours, so evidence for ice expires only after a gap of this length.
MAX_GAP_STEPS = 144


class AlarmEvent(Struct):
    """One alarm. It ends a step after its last row."""

    start_s: float
    end_s: float
    peak_probability: float
    lost_kwh: float | None  # None without a power curve in kW.
    ongoing: bool = True

    @property
    def net_loss_kwh(self) -> float | None:
        """The lost energy, at least 0. Rows above the power curve offset those below it."""
        return None if self.lost_kwh is None else round(max(self.lost_kwh, 0.0), 1)


class ScoredRows(Struct, frozen=True):
    """Consecutive rows of one machine. `recovery_rows` normal rows in sequence end an alarm."""

    seconds: NDArray[np.float64]
    step_seconds: float
    log_odds: NDArray[np.float32]
    conditions: RowConditions
    recovery_rows: int
    shortfall_kw: NDArray[np.float32] | None = None

    def iterate_rows(self) -> Iterator[tuple[float, float, bool, bool, bool, bool]]:
        """Yield each row's time, log-odds, and `blind`, `recovered`, `repeated` and `thawed`."""
        conditions = self.conditions
        masks = conditions.blind, conditions.recovered, conditions.repeated, conditions.thawed
        columns = (
            np.ascontiguousarray(column).data for column in (self.seconds, self.log_odds, *masks)
        )
        return zip(*columns, strict=True)


class AlarmDebouncer(Struct, omit_defaults=True):
    """The debounce state between rows, so that a record may be processed in any pieces."""

    latest_s: float | None = None
    evidence: float = 0.0
    event: AlarmEvent | None = None
    recovered_rows: int = 0

    def copy_state(self) -> AlarmDebouncer:
        """Return a copy that later rows do not change."""
        return replace(self, event=self.event and replace(self.event))

    def process_rows(
        self,
        rule: DebounceConfig,
        rows: ScoredRows,
        checkpoints: dict[int, AlarmDebouncer] | None = None,
    ) -> tuple[NDArray[np.bool_], list[AlarmEvent]]:
        """Return each row's alarm, and the events that `rows` began, continued or ended.

        `checkpoints` gains the state before the first row of each day that it lacks.
        """
        alarms, step_seconds = np.zeros(len(rows.seconds), bool), rows.step_seconds
        events = [self.event] if self.event else []
        for row, (time, log_odds, blind, recovered, repeated, thawed) in enumerate(
            rows.iterate_rows()
        ):
            if checkpoints is not None and (day := int(time // SECONDS_PER_DAY)) not in checkpoints:
                checkpoints[day] = self.copy_state()
            max_gap_steps = GAP_STEPS if self.event else MAX_GAP_STEPS
            if (
                self.latest_s is not None
                and time - self.latest_s > 1.001 * max_gap_steps * step_seconds
            ):
                self._reset_evidence()
            # During a thaw, only a probability above 0.5 is evidence for ice.
            level = 0 if thawed else rule.clear_level if self.event else rule.level
            self.latest_s, margin = time, log_odds - level
            if self.event:
                sees_ice = margin > 0 and not blind
                if recovered and margin <= 0:
                    self.recovered_rows += 1
                    self.evidence += min(-margin, rule.row_limit)
                elif sees_ice or not repeated:
                    self._reset_evidence()
                is_sustained = self.recovered_rows >= rows.recovery_rows
                if (is_sustained and self.evidence >= rule.to_clear) or (thawed and not sees_ice):
                    self.event.ongoing, self.event = False, None
                    self._reset_evidence()
            elif not blind and (margin > 0 or self.evidence):
                self.evidence = max(self.evidence + min(margin, rule.row_limit), 0)
                if self.evidence >= rule.to_raise:
                    lost_kwh = None if rows.shortfall_kw is None else 0.0
                    self.evidence, self.event = 0, AlarmEvent(time, time, 0, lost_kwh)
                    events.append(self.event)
            if event := self.event:
                alarms[row], event.end_s = True, time + step_seconds
                probability = 0 if blind else (1 + math.tanh(log_odds / 2)) / 2
                event.peak_probability = max(event.peak_probability, probability)
                if rows.shortfall_kw is not None:
                    row_kwh = rows.shortfall_kw.item(row) * step_seconds / 3600
                    event.lost_kwh = (event.lost_kwh or 0) + row_kwh
        return alarms, events

    def _reset_evidence(self) -> None:
        self.evidence, self.recovered_rows = 0, 0
