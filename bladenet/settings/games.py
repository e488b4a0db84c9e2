"""The settings of the two Stackelberg games, in the games' own units."""

from typing import Annotated

from pydantic import Field

from bladenet.settings.fields import GameValue, PerPeerValues, SettingsTable


class CrowdSettings(SettingsTable):
    """The game of `--incentive crowd`, in units of `game_unit` and seconds.

    A list has a value for each peer, in the order of the data, and repeats if it is short.
    """

    published: bool = False
    """Plays the game as published: with no joining fee, and rates that ignore the budget."""
    accuracy_value: GameValue = 16
    """α: what a worker's accuracy is worth to the buyer."""
    freshness_value: GameValue = 10
    """β: what a worker's freshness is worth to the buyer."""
    communication_cost: GameValue = 0.5
    """s: what it costs a worker to send an update."""
    accuracy_cost: PerPeerValues = (3, 3.5, 4, 4.5, 5)
    """γ: what accuracy costs each peer."""
    freshness_cost: PerPeerValues = (2, 2.5, 3, 3.5, 4)
    """δ: what freshness costs each peer."""
    seconds: PerPeerValues = (2,)
    """The least time that each peer needs for an update."""


class ComputeSettings(SettingsTable):
    """The game of `--incentive compute`. Units and lists are as for `crowd`."""

    deadline_seconds: Annotated[GameValue, Field(gt=0)] = 10
    """The time that a worker has. The buyer values what it saves of this."""
    time_value: GameValue = 10
    """v: what a second saved is worth to the buyer."""
    cycles: PerPeerValues = (10,)
    """μ: the work in each peer's update."""
    energy_cost: PerPeerValues = (0.05,)
    """a: an update at speed q costs the peer a · μ · q²."""
    max_speed: PerPeerValues = (5,)
    """The most cycles that each peer can do in a second."""
