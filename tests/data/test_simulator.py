import numpy as np

from bladenet.data.simulator import RATED_KW, simulate_farm


def hash_farm(turbines, seed):
    return [record.hash_content() for record in simulate_farm(turbines, 5, seed)]


def test_a_seed_determines_each_turbine_regardless_of_farm_size():
    assert hash_farm(2, seed=1) == hash_farm(3, seed=1)[:2]
    assert len({*hash_farm(2, seed=1), *hash_farm(2, seed=2)}) == 4


def test_turbines_are_plausible_and_named_as_simulated():
    for turbine in simulate_farm(3, 120, seed=0):
        wind, power, ambient = map(turbine.get_channel, ("wind_speed", "power", "ambient_temp"))
        iced = turbine.labels == 1
        assert turbine.name.startswith("simulated")
        assert 0.01 < iced.mean() < 0.15
        assert 5 < wind.mean() < 10
        assert 0.99 * RATED_KW < power.max() < 1.03 * RATED_KW
        assert np.abs(power[wind < 2]).max() < 0.03 * RATED_KW
        assert np.quantile(ambient[iced], 0.95) < 1.5
        assert iced[ambient < 0].mean() < 0.3, "frost alone must not give the label away"
        breeze = (wind > 7) & (wind < 8)
        assert power[breeze & iced].mean() < 0.9 * power[breeze & ~iced].mean()
