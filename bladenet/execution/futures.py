"""Waits for futures in a way that Ctrl-C can interrupt.

Importing polars sets SA_RESTART on SIGINT, after which a wait with no timeout ignores the signal.
User code may import polars at any time, so resetting the flag once would not be enough.
"""

from collections.abc import Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait

SIGNAL_POLL_SECONDS = 0.1


def wait_for_any[Result](futures: Collection[Future[Result]]) -> set[Future[Result]]:
    """Block until at least one of the non-empty `futures` is done, and return those that are."""
    while not (done := wait(futures, SIGNAL_POLL_SECONDS, FIRST_COMPLETED).done):
        pass
    return done


def wait_for_result[Result](future: Future[Result]) -> Result:
    """Return the result of `future`, or raise its exception."""
    if not future.done():
        wait_for_any([future])
    return future.result()


def iterate_completed[Result](futures: Collection[Future[Result]]) -> Iterator[Future[Result]]:
    """Yield each of `futures` once it is done."""
    pending = set(futures)
    while pending:
        done = wait_for_any(pending)
        pending -= done
        yield from done
