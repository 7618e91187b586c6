"""Uploads in a background thread, so that training continues while the tracking store is slow or unavailable."""

import math
import threading
import time
from collections.abc import Callable

from pipeline.tracking.retry import call_with_retry, get_retry_timeout
from pipeline.tracking.store import TrackingStore

HEARTBEAT_INTERVAL_SECONDS = 30.0


class BackgroundUploader:
    """Runs the most recently submitted upload until it succeeds. Each upload must subsume all earlier ones."""

    def __init__(self, store: TrackingStore, send_heartbeat: Callable[[], None]) -> None:
        self.store, self._send_heartbeat = store, send_heartbeat
        self.cpu_seconds = 0.0
        self._pending_upload: Callable[[], None] | None = None
        self._error: Exception | None = None
        self._retry_deadline = math.inf
        self._is_closed = False
        self._condition = threading.Condition()
        threading.Thread(target=self._run_uploads, daemon=True).start()

    def submit_upload(self, upload: Callable[[], None]) -> None:
        """Replace the pending upload. Raises the error that ended the thread, if there is one."""
        with self._condition:
            if self._error:
                raise self._error
            self._pending_upload = upload
            self._condition.notify_all()

    def wait_until_idle(self, timeout: float | None = None) -> None:
        with self._condition:
            self._condition.wait_for(lambda: self._pending_upload is None or self._error, timeout)

    def flush(self) -> None:
        """Wait for the pending upload. Raises a permanent error, or a transient one after the retry timeout."""
        self._retry_deadline = time.monotonic() + get_retry_timeout(self.store)
        self.wait_until_idle()
        if self._error and self._pending_upload:
            raise self._error

    def close(self) -> None:
        with self._condition:
            self._is_closed, self._retry_deadline = True, -math.inf
            self._condition.notify_all()

    def _run_uploads(self) -> None:
        while not self._error:
            with self._condition:
                self._condition.wait_for(lambda: self._pending_upload or self._is_closed, HEARTBEAT_INTERVAL_SECONDS)
                if self._is_closed:
                    return
            try:
                call_with_retry(self.store, self._run_pending_upload, lambda: self._retry_deadline)
            except Exception as error:
                with self._condition:
                    self._error = error
                    self._condition.notify_all()

    def _run_pending_upload(self) -> None:
        upload = self._pending_upload
        self._send_heartbeat()
        if upload:
            upload()
        self.cpu_seconds = time.thread_time()
        with self._condition:
            if self._pending_upload is upload:
                self._pending_upload = None
            self._condition.notify_all()
