"""Builds a grid of runs. Each cell is a complete `Settings`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from bladenet.errors import BadInput
from bladenet.experiments.attacks import CEILING_ATTACK
from bladenet.settings import Settings, flatten_settings, parse_settings, set_setting

MAX_CELLS = 100_000

# Without --data, runs are this small unless the user says otherwise, so that a grid takes minutes.
SMALL_SIMULATION = {"rounds": 12, "steps": 12, "simulated_days": 60}
DEFAULT_AXES: dict[str, Sequence[object]] = {
    "attack": ("noise", "label-flip", "edge", "free-rider"),
    "attackers": (0, 0.4, 0.8),
    "defence": ("default", "published", "none", "median"),
    "seed": (0, 1, 2),
}


@dataclass(frozen=True)
class Grid:
    """The `cells` of a sweep. `axes` are the setting keys that vary, with the seed last."""

    axes: Sequence[str]
    cells: Sequence[Settings]

    def get_coordinates(self, cell: Settings) -> dict[str, Any]:
        """Return the value of `cell` on each axis."""
        values = flatten_settings(cell)
        return {axis: values[axis] for axis in self.axes}


def build_grid(
    fixed: Mapping[str, Any], axes: Mapping[str, Sequence[object]], ceilings: bool
) -> Grid:
    """Return the Cartesian product of `axes`, on top of the `fixed` settings.

    With `ceilings`, add for each attacked cell the reference run from `get_ceiling_cell`.
    """
    if (size := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise BadInput(f"the grid has {size} cells, and the limit is {MAX_CELLS}")
    cells: dict[Settings, None] = {}
    for values in product(*axes.values()):
        raw_settings = {"chain": "none", **fixed}
        for key, value in zip(axes, values, strict=True):
            set_setting(raw_settings, key, value)
        cell = parse_settings(raw_settings)
        if not cell.attackers:
            cell = cell.model_copy(update={"attack": None})
        if ceilings and cell.attackers:
            cells[get_ceiling_cell(cell)] = None
        cells[cell] = None
    keys = dict.fromkeys(("attack", "attackers", "defence", *axes))
    return Grid([*(key for key in keys if key != "seed"), "seed"], list(cells))


def get_ceiling_cell(cell: Settings) -> Settings:
    """Return the reference for `cell`: the default defence, without the hostile updates."""
    return cell.model_copy(update={"attack": cell.attack and CEILING_ATTACK, "defence": "default"})
