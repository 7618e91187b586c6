"""The clock of `--minutes`. Tests replace `read_clock`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_command_start_time: ContextVar[float | None] = ContextVar("command_start_time", default=None)


def read_clock() -> float:
    return time.monotonic()


@contextmanager
def time_command() -> Iterator[None]:
    """Inside the block, a deadline counts from its start, and so includes the imports of a step."""
    token = _command_start_time.set(read_clock())
    try:
        yield
    finally:
        _command_start_time.reset(token)


def get_start_time() -> float:
    """Return the start of the current command, or else the current time."""
    return _command_start_time.get() or read_clock()
