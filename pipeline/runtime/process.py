"""Avoids collecting and destroying the many objects that torch and MLflow create when they are imported.

This changes the state of the whole process, so it applies only inside `own_process`, and never to the Python API.
"""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

is_process_owned = ContextVar("is_process_owned", default=False)


@contextmanager
def own_process() -> Iterator[None]:
    """Wrap a whole program. After its SystemExit, threads are joined and exit handlers run, but no module is freed."""
    exit_code: object = None

    def exit_immediately() -> None:
        if isinstance(exit_code, int):
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(exit_code)

    atexit.register(exit_immediately)  # handlers run in reverse order, so those of later imports precede it
    is_process_owned.set(True)
    try:
        yield
    except SystemExit as error:
        exit_code = error.code
        raise


@contextmanager
def freeze_new_objects() -> Iterator[None]:
    """Pause the garbage collector, and then exempt all objects from it. Cycles that exist by then are never freed."""
    if not (is_process_owned.get() and gc.isenabled()):
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
