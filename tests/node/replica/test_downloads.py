"""Large transfers, over a link with a delay and a speed, in logical time."""

import heapq
from itertools import count

import numpy as np
import pytest

from bladenet.node.links.link import TokenBucket
from bladenet.node.replica.downloads import MAX_CHUNKS_IN_FLIGHT, DownloadManager
from bladenet.node.replica.frames import (
    CHUNK_BYTES,
    ChunkResponse,
    GossipSummary,
    decode_frame,
    encode_frame,
    is_chunk,
)
from bladenet.primitives.tensors import Tensors

CHUNK_COUNT, TIMEOUT_SECONDS = 80, 6
UPDATE = Tensors({"w": np.arange(CHUNK_COUNT * CHUNK_BYTES // 4 - 100, dtype=np.float32)})
RAW = UPDATE.to_bytes()


def simulate_download(
    delay_seconds, chunk_seconds, answers=lambda source, number: True, sources=(b"a",)
):
    """Return the duration, the longest wait of a vote behind chunks, and the requested offsets."""
    downloads, requested_offsets, numbers = (
        DownloadManager(len(RAW) * 10, TIMEOUT_SECONDS),
        [],
        count(),
    )
    downloads.request_tensors(UPDATE.digest, sources)
    events, free_at, longest_wait = [(0.0, next(numbers), None, None)], 0.0, 0.0
    while True:
        now, _, source, chunk = heapq.heappop(events)
        assert now < 10_000
        if chunk is None:
            heapq.heappush(events, (now + 1, next(numbers), None, None))
        elif tensors := downloads.handle_chunk(source, chunk):
            assert tensors == UPDATE
            return now, longest_wait, requested_offsets
        for send in downloads.generate_requests(now):
            requested_offsets.append(offset := decode_frame(send.frame).offset)
            if answers(send.peer, len(requested_offsets)):
                free_at = max(free_at, now + delay_seconds) + chunk_seconds
                longest_wait = max(longest_wait, free_at - now - delay_seconds)
                answer = ChunkResponse(
                    UPDATE.digest, offset, len(RAW), RAW[offset : offset + CHUNK_BYTES]
                )
                heapq.heappush(events, (free_at, next(numbers), send.peer, answer))


def test_latency_does_not_slow_a_transfer_and_each_chunk_is_requested_once():
    seconds, _, requested_offsets = simulate_download(delay_seconds=0.2, chunk_seconds=0.002)
    assert requested_offsets == list(range(0, len(RAW), CHUNK_BYTES))
    assert seconds < 0.2 * (CHUNK_COUNT / MAX_CHUNKS_IN_FLIGHT + 6)


@pytest.mark.parametrize("chunk_s", [0.1, 0.3, 2])
def test_a_vote_waits_about_a_second_or_one_chunk_behind_a_transfer(chunk_s):
    _, wait_seconds, requested_offsets = simulate_download(
        delay_seconds=0.05, chunk_seconds=chunk_s
    )
    assert wait_seconds <= 1 + chunk_s + 1e-6 and len(requested_offsets) == CHUNK_COUNT


def test_lost_chunk_is_requested_again():
    seconds, _, requested_offsets = simulate_download(
        0.01, 0.002, answers=lambda _, number: number not in (1, 30)
    )
    assert (
        seconds < 3 * TIMEOUT_SECONDS
        and len(requested_offsets) <= CHUNK_COUNT + 1 + MAX_CHUNKS_IN_FLIGHT
    )


def test_a_source_that_goes_silent_is_replaced_however_large_the_model():
    seconds, _, _ = simulate_download(
        0.01, 0.002, lambda source, n: source == b"b" or n < 20, (b"a", b"b")
    )
    assert seconds < 4 * TIMEOUT_SECONDS


def test_only_a_chunk_counts_as_one_frame_whatever_its_size():
    chunk = encode_frame(ChunkResponse(UPDATE.digest, 2**39, 2**39, bytes(CHUNK_BYTES)))
    others = encode_frame(GossipSummary(1, 0, bytes(CHUNK_BYTES))), chunk + bytes(CHUNK_BYTES)
    assert is_chunk(chunk) and not any(map(is_chunk, others))
    bucket = TokenBucket()
    assert not any(bucket.charge_frame(chunk) for _ in range(3000))
