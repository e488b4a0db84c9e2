"""Fetches tensors by digest, in chunks, from whichever links have them."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from bladenet.node.replica.actions import SendFrame
from bladenet.node.replica.frames import CHUNK_BYTES, ChunkRequest, ChunkResponse, encode_frame
from bladenet.primitives.protocol_errors import MalformedMessage, MissingTensors
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address, Digest

SLOW_BYTES_PER_SECOND = 2**20  # Below this rate, a second source is requested too.
MAX_TIMEOUT_MULTIPLE = 8  # Caps the backoff of a chunk's timeout.
# The number of chunks in flight equals the number received in this interval. So latency does not
# limit throughput, and on a slow link a vote is queued for no longer than this.
IN_FLIGHT_WINDOW_SECONDS = 1.0
MAX_CHUNKS_IN_FLIGHT = 16


@dataclass
class _DownloadRequest:
    sources: list[Address] = field(default_factory=list)
    backoff_exponent: int = 0
    add_source_at: float = -math.inf


@dataclass
class _Transfer:
    digest: Digest
    timeout_seconds: float
    request_at: float = -math.inf
    received: bytearray = field(default_factory=bytearray)
    size: int = 0
    requested_bytes: int = 0
    is_progressing: bool = False  # A full chunk has arrived since the last request.
    arrivals: deque[float] = field(default_factory=lambda: deque(maxlen=MAX_CHUNKS_IN_FLIGHT))

    def take_next_offsets(self, now: float) -> range:
        """Return the offsets to request now. After a loss, that is only the missing chunk."""
        received_bytes = len(self.received)
        if self.is_progressing:
            self.arrivals.append(now)
            window = sum(now - at < IN_FLIGHT_WINDOW_SECONDS for at in self.arrivals)
            offsets = range(
                self.requested_bytes,
                min(received_bytes + window * CHUNK_BYTES, self.size),
                CHUNK_BYTES,
            )
        else:
            self.arrivals.clear()
            self.requested_bytes = received_bytes
            offsets = range(received_bytes, received_bytes + 1)
        self.requested_bytes += len(offsets) * CHUNK_BYTES
        self.is_progressing = False
        return offsets


class DownloadManager:
    """Schedules downloads. A link carries one transfer at a time, and transfers never mix.

    So a hostile source can waste only its own link, and memory is one update per link.
    """

    def __init__(self, max_bytes: int, timeout_seconds: float) -> None:
        self._max_bytes, self._timeout_seconds = max_bytes, timeout_seconds
        self._requests: dict[Digest, _DownloadRequest] = {}
        self._transfers: dict[Address, _Transfer] = {}
        self._timeout_counts = Counter[Address]()  # By source.

    @property
    def has_pending(self) -> bool:
        """Whether any download is unfinished."""
        return bool(self._requests)

    def request_tensors(self, digest: Digest, sources: Iterable[Address]) -> None:
        """Request the tensors with `digest`, which `sources` may have."""
        request = self._requests.setdefault(digest, _DownloadRequest())
        request.sources += [source for source in sources if source not in request.sources]

    def cancel_all_except(self, digests: Iterable[Digest]) -> None:
        """Cancel all downloads but those of `digests`."""
        self._requests = {
            digest: self._requests[digest] for digest in digests if digest in self._requests
        }
        self._transfers = {s: t for s, t in self._transfers.items() if t.digest in self._requests}

    def handle_reconnect(self, source: Address) -> None:
        """Repeat the last request to `source`, whose response was lost with the old link."""
        if transfer := self._transfers.get(source):
            transfer.request_at, transfer.timeout_seconds = -math.inf, self._timeout_seconds

    def generate_requests(self, now: float) -> Iterator[SendFrame]:
        """Yield the chunk requests that are due at `now`."""
        busy = defaultdict(list)
        for source, transfer in self._transfers.items():
            busy[transfer.digest].append(source)
        for digest, request in self._requests.items():
            self._maybe_add_source(digest, request, busy[digest], now)
        for source, transfer in self._transfers.items():
            if now >= transfer.request_at:
                transfer.request_at = now + transfer.timeout_seconds
                # Back off, since repeated requests would congest a slow link.
                transfer.timeout_seconds = min(
                    2 * transfer.timeout_seconds, MAX_TIMEOUT_MULTIPLE * self._timeout_seconds
                )
                for offset in transfer.take_next_offsets(now):
                    yield SendFrame(source, encode_frame(ChunkRequest(transfer.digest, offset)))

    def handle_chunk(self, source: Address, chunk: ChunkResponse) -> Tensors | None:
        """Add `chunk` from `source`, and return the tensors once they are complete and verified."""
        transfer = self._transfers.get(source)
        if not transfer or transfer.digest != chunk.tensors:
            return None
        if chunk.offset != len(transfer.received):
            return None
        transfer.received += chunk.data
        transfer.size, transfer.is_progressing = chunk.size, len(chunk.data) == CHUNK_BYTES
        transfer.request_at, transfer.timeout_seconds = -math.inf, self._timeout_seconds
        if chunk.data and len(transfer.received) < chunk.size <= self._max_bytes:
            return None
        del self._transfers[source]
        self._requests[transfer.digest].sources.remove(source)
        if not chunk.size:
            return None
        if chunk.size > self._max_bytes:
            detail = f"tensors of {chunk.size} bytes, where an update has {self._max_bytes} at most"
            raise MalformedMessage(detail, source)
        raw = bytes(transfer.received)
        transfer.received.clear()
        tensors = Tensors.from_bytes(raw)
        if tensors.digest != transfer.digest:
            raise MissingTensors(
                f"the chunks do not match the requested digest 0x{transfer.digest.hex()}", source
            )
        self.cancel_all_except([digest for digest in self._requests if digest != tensors.digest])
        return tensors

    def _maybe_add_source(
        self, digest: Digest, request: _DownloadRequest, busy: Sequence[Address], now: float
    ) -> None:
        """Start a transfer from another source if those in `busy` are slow.

        A source with fewer timeouts starts at once, so that stalling works only once.
        """
        idle = (source for source in request.sources if source not in self._transfers)
        if (best := min(idle, key=self._timeout_counts.__getitem__, default=None)) is None:
            return
        # The first source's delay grows with the model size, so skip it after a disconnect.
        max_timeout_seconds = MAX_TIMEOUT_MULTIPLE * self._timeout_seconds
        silent = all(
            self._transfers[source].timeout_seconds >= max_timeout_seconds for source in busy
        )
        if now >= request.add_source_at or (busy and silent):
            self._timeout_counts.update(busy)
            # More sources would congest a slow local link, unless the current ones send nothing.
            request.backoff_exponent += any(self._transfers[source].received for source in busy)
        elif any(self._timeout_counts[source] <= self._timeout_counts[best] for source in busy):
            return
        self._transfers[best] = _Transfer(digest, self._timeout_seconds)
        head_start = self._timeout_seconds + self._max_bytes / SLOW_BYTES_PER_SECOND
        request.add_source_at = now + head_start * min(
            2**request.backoff_exponent, MAX_TIMEOUT_MULTIPLE
        )
