"""The pool that decodes images."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import current_process

from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor

from pipeline.errors import ExecutionError


def count_cores() -> int:
    """Return the number of cores that this process may use, within a container's quota."""
    return cpu_count()


def _initialize_worker(parent_pid: int) -> None:
    """Ignore SIGINT, which the parent handles, and exit when the parent does, even if it is killed."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch_parent, daemon=True).start()


@contextmanager
def start_workers(worker_count: int, use_processes: bool) -> Iterator[Executor]:
    """Threads start at once and suit large images. Many small files need processes, because of the GIL."""
    pool: Executor
    if use_processes and worker_count > 1 and not current_process().daemon:
        # loky neither forks a process that has threads nor runs the user's script again.
        environment = {"OPENBLAS_NUM_THREADS": "1"}
        pool = ProcessPoolExecutor(
            worker_count, initializer=_initialize_worker, initargs=(os.getpid(),), env=environment
        )
    else:
        pool = ThreadPoolExecutor(worker_count)
    try:
        with pool:
            yield pool
    except BrokenExecutor as error:
        raise ExecutionError(
            "An image decoding process died, possibly out of memory. Free some memory and retry."
        ) from error
