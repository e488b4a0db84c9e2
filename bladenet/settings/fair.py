"""The settings of `--incentive model-fair`."""

from typing import Annotated

from pydantic import Field

from bladenet.settings.fields import SettingsTable, StringList

MIN_AGGREGATORS = 3  # They are the contract's members, and it takes no block from fewer.


class FairSettings(SettingsTable):
    """The pay of `--incentive model-fair`, where parties train and earn a better model."""

    stewards: Annotated[int | StringList, Field(union_mode="left_to_right")] = MIN_AGGREGATORS
    """The peers that validate and seal: their names, or how many of the last. At least three."""
    published: bool = False
    """Discards each party's own update from its model, and weighs updates by samples."""
    steward_data: float = Field(default=0.15, gt=0, lt=1)
    """When images are partitioned, the fraction of the training images that stewards get."""
    standalone_turns: int | None = Field(default=None, ge=1, le=10**6)
    """The turns of training alone that `standalone` measures. By default, `rounds`."""

    @property
    def aggregator_count(self) -> int:
        """The number of aggregators that `stewards` specifies."""
        return self.stewards if isinstance(self.stewards, int) else len(self.stewards)
