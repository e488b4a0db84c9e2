"""Simulated ten-minute SCADA records of a cold-climate wind farm, for the demo and for tests.

Ice, curtailment and faults all cost power. They differ in temperature, pitch and rotor speed.
"""

import numpy as np
from numpy.typing import NDArray

from bladenet.data.records import SECONDS_PER_DAY, SensorRecord

STEP_SECONDS = 600
ROWS_PER_DAY = SECONDS_PER_DAY // STEP_SECONDS
START_TIMESTAMP = 1_699_999_200
RATED_KW = 2000.0
CUT_IN_MS = 3.0
CUT_OUT_MS = 25.0
ICE_LABEL_THRESHOLD = 0.04  # The fractional loss of lift from which a row is labelled iced.

Signal = NDArray[np.float64]


def simulate_farm(turbines: int, days: int, seed: int) -> list[SensorRecord]:
    """Return labelled records of `days` days for `turbines` turbines, determined by `seed`."""
    return [
        _simulate_turbine(
            f"simulated_{number:02}", days * ROWS_PER_DAY, np.random.default_rng([seed, number])
        )
        for number in range(1, turbines + 1)
    ]


def _simulate_turbine(name: str, row_count: int, rng: np.random.Generator) -> SensorRecord:
    def sample_noise(scale: float) -> Signal:
        return rng.normal(0, scale, row_count)

    # The length of two Gaussian components is Rayleigh distributed, as wind speeds are.
    wind = rng.uniform(5.2, 6.4) * np.hypot(
        _sample_drift(rng, row_count, 100), _sample_drift(rng, row_count, 100)
    )
    daily = 2 * np.sin(2 * np.pi * np.arange(row_count) / ROWS_PER_DAY)
    ambient = rng.uniform(-1, 3) + 4 * _sample_drift(rng, row_count, 150) + daily
    ice = _simulate_ice(ambient, _sample_drift(rng, row_count, 40), wind)
    curtailed = _sample_episodes(rng, row_count, per_day=0.15, depth=(0.15, 0.5))
    fault = _sample_episodes(rng, row_count, per_day=0.08, depth=(0.1, 0.3))
    serviced = _sample_episodes(rng, row_count, per_day=0.05, depth=(1, 1)) > 0
    running = (wind > CUT_IN_MS) & (wind < CUT_OUT_MS) & ~serviced

    rated_ms = rng.uniform(11.3, 12.5)
    # Ice reduces lift. In high wind the turbine still reaches rated power, with less pitch.
    effective_wind = wind * np.cbrt((1 - ice) * (1 + sample_noise(0.08)))
    available = np.clip((effective_wind**3 - CUT_IN_MS**3) / (rated_ms**3 - CUT_IN_MS**3), 0, 1)
    load = running * available * (1 - curtailed) * (1 - fault)
    rotor = running * np.clip(6.5 + wind, 10, 15) * (1 - 0.2 * ice - 0.1 * fault) + sample_noise(
        0.15
    )
    pitch = 2 * np.maximum(effective_wind - rated_ms, 0) + 12 * curtailed
    heat = _smooth_exponentially(load, 6)
    channels = {
        "ambient_temp": ambient + sample_noise(0.3),
        "current": 830 * 2 * load + sample_noise(8),
        "gear_oil_temp": 44 + 12 * heat + 0.2 * ambient + sample_noise(0.8),
        "generator_bearing_temp": 36 + 40 * heat + 0.6 * ambient + sample_noise(1.5),
        "generator_speed": 113 * rotor + sample_noise(5),
        "generator_winding_temp": 45 + 85 * heat + 0.5 * ambient + sample_noise(2),
        "hub_temp": 18 + 0.9 * ambient + sample_noise(1),
        "hydraulic_oil_temp": 35 + 8 * heat + 0.5 * ambient + sample_noise(1.5),
        "nacelle_temp": 14 + 5 * heat + 0.8 * ambient + sample_noise(1),
        "pitch_angle": np.where(running, pitch, 85) + sample_noise(0.4),
        "power": RATED_KW * load + sample_noise(8),
        "reactive_power": -60 - 120 * load + sample_noise(25),
        "rotor_speed": rotor,
        "spinner_temp": 4 + ambient + sample_noise(0.7),
        "wind_speed": np.maximum(wind + sample_noise(0.15), 0),
        "yaw_error": sample_noise(6),
    }
    return SensorRecord(
        name=name,
        channels=tuple(channels),
        seconds=START_TIMESTAMP + STEP_SECONDS * np.arange(row_count, dtype=np.float64),
        values=np.stack(list(channels.values()), axis=1, dtype=np.float32),
        labels=(running & (ice > ICE_LABEL_THRESHOLD)).astype(np.int8),
    )


def _smooth_exponentially(signal: Signal, memory_rows: int) -> Signal:
    kernel = np.exp(-np.arange(6 * memory_rows) / memory_rows)
    return np.asarray(np.convolve(signal, kernel / kernel.sum())[: len(signal)], dtype=np.float64)


def _sample_drift(rng: np.random.Generator, row_count: int, memory_rows: int) -> Signal:
    """Return autocorrelated noise of unit variance, with a time constant of `memory_rows`."""
    warm_up = 6 * memory_rows
    return _smooth_exponentially(
        rng.normal(0, (2 * memory_rows) ** 0.5, warm_up + row_count), memory_rows
    )[warm_up:]


def _simulate_ice(ambient: Signal, moisture: Signal, wind: Signal) -> Signal:
    """Return the fraction of lift lost. Ice grows in freezing fog, melts above 0 °C, and sheds."""
    growth = np.where((ambient < 0) & (moisture > 1.3), 0.02 + 0.003 * wind, -0.015)
    growth[ambient > 1] = -0.08
    ice = np.zeros(len(growth))
    for row in range(1, len(ice)):
        ice[row] = min(max(ice[row - 1] + growth[row], 0), 0.45)
    return ice


def _sample_episodes(
    rng: np.random.Generator, row_count: int, per_day: float, depth: tuple[float, float]
) -> Signal:
    """Return zeros, except for episodes of two to ten hours with a value drawn from `depth`."""
    signal = np.zeros(row_count)
    for start in np.flatnonzero(rng.random(row_count) < per_day / ROWS_PER_DAY):
        signal[start : start + rng.integers(12, 60)] = rng.uniform(*depth)
    return signal
