"""The parent `mlflow run` process, which passes on neither its working directory nor SIGTERM."""

import os
import signal
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil


def get_machine_id() -> str:
    """Return an id shared by the processes of one PID namespace. Containers may have equal host names."""
    return f"{socket.gethostname()}/{psutil.Process(min(psutil.pids())).create_time():.0f}"


def is_process_alive(pid: int, create_time: float) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return abs(process.create_time() - create_time) < 2 and process.status() != psutil.STATUS_ZOMBIE
    return False


def attach_to_launcher() -> None:
    """Change to the working directory of `mlflow run`, and raise SIGTERM when that process exits."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents()[:2]:  # the direct parent may be a shell
            arguments = [Path(argument).stem for argument in parent.cmdline()[:5]]
            if "mlflow" in arguments and "run" in arguments:
                os.chdir(parent.cwd())
                identity = parent.pid, parent.create_time()
                threading.Thread(target=_terminate_after_exit, args=identity, daemon=True).start()
                return


def _terminate_after_exit(pid: int, create_time: float) -> None:
    while is_process_alive(pid, create_time):
        time.sleep(0.5)
    signal.raise_signal(signal.SIGTERM)
