"""The public data that an owner submits to become a founder or to be admitted."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from bladenet.chain.events import MemberProfile
from bladenet.errors import BadInput
from bladenet.primitives.types import Address
from bladenet.settings import Settings
from bladenet.storage.files import VersionedDocument, read_versioned

FORMAT = 1
FILE = "application.json"
# The settings that determine an owner's sample count.
COUNTING_KEYS = ("task", "step_seconds", "images.classes", "images.unlabelled")


class MembershipRequest(VersionedDocument):
    """All that the other members learn about an owner. `address` is hexadecimal."""

    address: Annotated[str, Meta(pattern=r"^0x[0-9a-fA-F]{40}\Z")]
    profile: MemberProfile
    channels: tuple[str, ...]
    counted_with: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    contact: bytes = b""  # Identifies its node to the aggregators, if it becomes a client.

    @property
    def member_address(self) -> Address:
        """The owner's address as bytes."""
        return bytes.fromhex(self.address[2:])

    def require_compatible(self, settings: Settings, channels: Collection[str]) -> None:
        """Raise `BadInput` unless the samples were counted as `settings` count them.

        The count fixes a member's weight permanently, so it must be on the federation's scale. An
        owner with sensor data must also have one of `channels`.
        """
        name = self.profile.name
        for key, shared in get_counting_settings(settings).items():
            if (requested := self.counted_with.get(key, shared)) != shared:
                value = f"'{json.dumps(shared)}'" if isinstance(shared, list) else shared
                raise BadInput(
                    f"{name} applied with {key} = {requested!r}, "
                    f"and the federation has {shared!r}; "
                    f"it must apply anew, from `bladenet node init --set {key}={value}`"
                )
        has_channels = settings.task_spec.has_sensor_data and self.profile.samples
        if has_channels and not {*self.channels} & {*channels}:
            raise BadInput(
                f"{name} has none of the others' channels, {sorted(channels)[:8]}; it must apply "
                "anew, from `bladenet node init --set columns.CHANNEL=COLUMN`"
            )


def get_counting_settings(settings: Settings) -> dict[str, Any]:
    """Return the `settings` that determine how samples are counted.

    Only turbine rows are averaged to a step.
    """
    if settings.task_spec.has_images:
        images = settings.images.model_dump(mode="json", include={"classes", "unlabelled"})
        return {"task": settings.task} | {f"images.{key}": value for key, value in images.items()}
    step = {"step_seconds": settings.step_seconds} if settings.task_spec.has_turbine_data else {}
    return {"task": settings.task} | step


def read_membership_request(path: Path) -> MembershipRequest:
    """Read the request at `path`, which is the file or the directory that holds it."""
    file = path / FILE if path.is_dir() else path
    request = read_versioned(file, MembershipRequest, FORMAT)
    if not request.profile.name.isprintable():
        raise BadInput(f"the name in {file} contains a control character")
    return request
