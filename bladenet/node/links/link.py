"""One stream to one member, with its rate and queue limits."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from bladenet.node.replica.frames import is_chunk

MAX_FRAMES_PER_SECOND = 400  # Per member.
MAX_BURST_FRAMES = 4000  # Exceeds the message count of a round in the largest federation.
FRAME_COST_BYTES = 2**16  # Each counts as one more frame, except in a chunk, which is not parsed.
MAX_QUEUED_FRAMES = 2048
MAX_QUEUED_BYTES = 2**24


class TokenBucket:
    """A rate limiter with the fraction `share` of a link's rate. Its balance may go negative."""

    def __init__(self, share: float = 1.0) -> None:
        self._rate, self._burst = share * MAX_FRAMES_PER_SECOND, share * MAX_BURST_FRAMES
        self._tokens, self._updated_at = self._burst, time.monotonic()

    def charge_frame(self, frame: bytes) -> float:
        """Deduct the cost of `frame`, and return the seconds until the balance is not negative."""
        now = time.monotonic()
        self._tokens = min(self._tokens + (now - self._updated_at) * self._rate, self._burst)
        self._tokens -= 1 if is_chunk(frame) else 1 + len(frame) // FRAME_COST_BYTES
        self._updated_at = now
        return max(-self._tokens / self._rate, 0)


class Link:
    """The outgoing queue of one stream.

    Frames that do not fit are dropped; the replica requests what it needs again.
    """

    def __init__(self, dialled: bool) -> None:
        self.dialled = dialled
        self.ended = asyncio.Event()
        self._queue: asyncio.Queue[bytes] = asyncio.Queue(MAX_QUEUED_FRAMES)
        self._queued_bytes = 0

    def send(self, frame: bytes) -> bool:
        """Queue `frame`, and return False if the queue has no room for it."""
        if self._queue.full() or self._queued_bytes + len(frame) > MAX_QUEUED_BYTES:
            return False
        self._queue.put_nowait(frame)
        self._queued_bytes += len(frame)
        return True

    async def drain_queue(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Pass queued frames to `write` at a limited rate, until cancelled."""
        bucket = TokenBucket(share=0.5)  # The other half covers frames that the network bunches up.
        while True:
            frame = await self._queue.get()
            self._queued_bytes -= len(frame)
            if pause := bucket.charge_frame(frame):
                await asyncio.sleep(pause)
            await write(frame)
