"""SIGINT and SIGTERM raise KeyboardInterrupt, except in sections that defer it until their state is consistent."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# `mlflow run` follows a Ctrl-C with its own signals. Only a SIGINT after this interval forces a stop.
DEBOUNCE_SECONDS = 2.0


class EvaluationCancelled(KeyboardInterrupt):
    """A stop request interrupted read-only work, so the state can still be saved."""


class StopRequest:
    def __init__(self) -> None:
        self.request_time: float | None = None
        self.defer_depth = 0
        self.is_cancellable = False
        self.is_pending = False  # requested, and KeyboardInterrupt is not raised yet

    def handle_signal(self, signal_number: int, frame: object) -> None:
        if self.request_time is not None:
            if signal_number == signal.SIGINT and time.monotonic() - self.request_time > DEBOUNCE_SECONDS:
                raise KeyboardInterrupt
            return
        self.request_time = time.monotonic()
        if not self.defer_depth:
            raise KeyboardInterrupt
        self.is_pending = True
        if self.is_cancellable:
            raise EvaluationCancelled


# Other threads start with an empty context, so they neither defer nor observe the main thread's request.
_stop_request: ContextVar[StopRequest | None] = ContextVar("stop_request", default=None)


def is_stop_requested() -> bool:
    request = _stop_request.get()
    return request is not None and request.request_time is not None


@contextmanager
def defer_interrupt() -> Iterator[None]:
    """Postpone the KeyboardInterrupt of a stop request until the outermost such block ends."""
    request = _stop_request.get() or StopRequest()
    request.defer_depth += 1
    try:
        yield
    finally:
        request.defer_depth -= 1
    if request.is_pending and not request.defer_depth:
        request.is_pending = False
        raise KeyboardInterrupt


@contextmanager
def allow_cancellation() -> Iterator[None]:
    """Mark long read-only work, in which a deferred stop request raises `EvaluationCancelled` immediately."""
    request = _stop_request.get() or StopRequest()
    request.is_cancellable = True
    try:
        yield
    finally:
        request.is_cancellable = False


@contextmanager
def handle_signals() -> Iterator[None]:
    """Install the signal handlers. Nested blocks share the stop request of the outermost one."""
    request = _stop_request.get() or StopRequest()
    token = _stop_request.set(request)
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, request.handle_signal) for number in signals}
    try:
        yield
    finally:
        _stop_request.reset(token)
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
