"""Overlaps two slow imports: a worker process imports one module, while the command imports MLflow.

The module then runs one function in the worker. The call and its outcome are pickled through the worker's stdin and
stdout. Threads cannot do this, because an import holds the GIL.
"""

import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from pipeline.errors import ExecutionError
from pipeline.runtime.process import freeze_new_objects, is_process_owned, own_process

_idle_workers: dict[str, subprocess.Popen[bytes]] = {}  # by module name


@contextmanager
def preload_module(module_name: str, use_worker: bool = True) -> Iterator[None]:
    """Import a module for `call_function`, and call its `warm_up` if it has one. With one core, no worker is used."""
    core_count = getattr(os, "process_cpu_count", os.cpu_count)() or 1
    if not (use_worker and core_count > 1 and is_process_owned.get()):
        _load_module(module_name)
        yield
        return
    worker = _idle_workers[module_name] = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, module_name],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for the command, which then kills the worker
    )
    try:
        with freeze_new_objects():  # this process is left with little work besides its imports
            yield
    finally:
        _idle_workers.pop(module_name, None)
        worker.kill()
        worker.communicate()


def call_function(module_name: str, function_name: str, *arguments: Any) -> Any:
    """Call a function in the worker that has preloaded its module, or else in this process."""
    if (worker := _idle_workers.pop(module_name, None)) is None:
        return getattr(import_module(module_name), function_name)(*arguments)
    assert worker.stdin and worker.stdout
    try:
        pickle.dump((function_name, arguments), worker.stdin)
        worker.stdin.flush()
        result, error = pickle.load(worker.stdout)
    except (BrokenPipeError, EOFError, pickle.UnpicklingError):
        raise ExecutionError(f"The worker process for {function_name} exited with code {worker.wait()}.") from None
    if error:
        raise error
    return result


def _load_module(module_name: str) -> ModuleType:
    with freeze_new_objects():
        module = import_module(module_name)
        if hasattr(module, "warm_up"):
            module.warm_up()
    return module


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns at the end of the file, even if the parent was killed
    os._exit(1)


def _serve_call(module_name: str) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints must not corrupt the reply
    sys.stdout = sys.stderr
    module = _load_module(module_name)
    with suppress(EOFError, BrokenPipeError), replies:  # the parent was killed
        function_name, arguments = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        outcome: tuple[Any, Exception | None]
        try:
            outcome = getattr(module, function_name)(*arguments), None
        except Exception as error:
            error.add_note(f"In the worker process:\n{traceback.format_exc()}")
            outcome = None, error
        pickle.dump(outcome, replies)


if __name__ == "__main__":
    with own_process():
        _serve_call(sys.argv[1])
        sys.exit(0)
