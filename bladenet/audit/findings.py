"""The record of one inconsistency that an audit found."""

from dataclasses import dataclass

from bladenet.primitives.types import Address


@dataclass(frozen=True, slots=True)
class Finding:
    """A violation of `rule`. `height` or `peer` is None if no single one is at fault."""

    height: int | None
    peer: Address | None
    rule: str
    detail: str
