"""Every call to the tracking store: transient errors are retried, and permanent ones are raised immediately."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import urllib3
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException, RestException

from pipeline.errors import ExecutionError
from pipeline.runtime.console import print_status
from pipeline.runtime.signals import defer_interrupt, is_stop_requested

if TYPE_CHECKING:
    from pipeline.tracking.store import TrackingStore

RETRY_INTERVAL_SECONDS = 2.0
SERVER_TIMEOUT_SECONDS, SQLITE_TIMEOUT_SECONDS = 600.0, 10.0
# MLflow reports some failed requests, such as those of a download, by their text alone.
FAILED_REQUEST = re.compile(r"API request to .* failed with (timeout|exception|error code (408|5\d\d))")
_is_retrying = ContextVar("is_retrying", default=False)


def get_retry_timeout(store: "TrackingStore") -> float:
    return SQLITE_TIMEOUT_SECONDS if store.uri.startswith("sqlite") else SERVER_TIMEOUT_SECONDS


def summarize_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


def _get_http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None)


def is_transient(error: BaseException | None) -> bool:
    """Return whether `error` or one of its causes is a network error, an overload or a server-side failure."""
    if error is None:
        return False
    if status := _get_http_status(error):
        return status >= 500 or status in (408, 429)
    if isinstance(error, MlflowException):
        status = error.get_http_status_code()  # 500 is also the default of errors that the client raises itself
        is_server_error = isinstance(error, RestException) and status == 500
        if is_server_error or status in (429, 503, 504) or FAILED_REQUEST.search(error.message):
            return True
    is_network_error = isinstance(error, ConnectionError | TimeoutError | urllib3.exceptions.HTTPError)
    return is_network_error or is_transient(error.__cause__ or error.__context__)


def call_with_retry[T](
    store: "TrackingStore", action: Callable[[], T], get_deadline: Callable[[], float] | None = None
) -> T:
    """Call `action` until it raises no transient error, or until the deadline (default: the retry timeout).

    Only the outermost of nested calls retries. A store that has never answered is not retried, as its URI may be wrong.
    """
    if _is_retrying.get():
        return action()
    default_deadline, has_warned = time.monotonic() + get_retry_timeout(store), False
    while True:
        token = _is_retrying.set(True)
        try:
            # An exception from a signal handler inside a query leaves SQLite's lock held.
            with nullcontext() if store.is_server else defer_interrupt():
                result = action()
            break
        except Exception as error:
            if not (store.has_responded and is_transient(error)):
                raise
            if is_stop_requested() or time.monotonic() > (get_deadline() if get_deadline else default_deadline):
                raise ExecutionError(f"The tracking store is unavailable ({summarize_error(error)}).") from error
            if not has_warned:
                print_status(f"The tracking store is unavailable ({summarize_error(error)}). Retrying.")
            has_warned = store.is_unavailable = True
        finally:
            _is_retrying.reset(token)
        time.sleep(RETRY_INTERVAL_SECONDS)
    if has_warned:
        print_status("The tracking store is available again.")
    store.has_responded, store.is_unavailable = True, False
    return result


class RetryingClient:
    """A proxy that passes each method call of an `MlflowClient` through `call_with_retry`."""

    def __init__(self, store: "TrackingStore", client: MlflowClient) -> None:
        self._store, self._client = store, client

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._client, name)
        return lambda *args, **kwargs: call_with_retry(self._store, lambda: method(*args, **kwargs))


@contextmanager
def skip_if_denied(store: "TrackingStore", warning: str) -> Iterator[None]:
    """Mark optional writes. On a permanent error, such as HTTP 403 or a deleted run, print `warning` once."""
    try:
        yield
    except Exception as error:
        is_store_error = isinstance(error, MlflowException | PermissionError) or _get_http_status(error)
        if not is_store_error or is_transient(error):
            raise
        if warning not in store.printed_warnings:
            store.printed_warnings.add(warning)
            print_status(f"{warning} ({summarize_error(error)}).")
