"""Limits torch to one thread, without importing it for a task that does not use it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Run torch on one thread within the context.

    The thread count changes the order of sums, and more threads do not speed up small batches.
    """
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield
