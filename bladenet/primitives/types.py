"""Fixed-size values. msgspec checks their sizes when it decodes them."""

from typing import Annotated

from msgspec import Meta

Address = Annotated[bytes, Meta(min_length=20, max_length=20)]
Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]
Signature = Annotated[bytes, Meta(min_length=64, max_length=64)]  # EIP-2098: r, then v and s.
Uint32 = Annotated[int, Meta(ge=0, lt=2**32)]
