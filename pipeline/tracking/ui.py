"""The MLflow UI on the store that the steps use."""

import os
import socket
import subprocess
import sys
import time
import webbrowser
from contextlib import suppress

import psutil

from pipeline.errors import ExecutionError, InputError
from pipeline.runtime.console import print_status
from pipeline.tracking import links
from pipeline.tracking.store import TrackingStore
from pipeline.tracking.views import build_steps_link

LOOPBACK = "127.0.0.1"


def _is_port_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def _show_url(url: str, browser: bool) -> None:
    print_status(f"MLflow UI: {url}")
    if browser:
        webbrowser.open(url)


def open_ui(port: int, browser: bool) -> None:
    """Serve the UI until interrupted. If the store is a server, only show its URL."""
    store = TrackingStore()
    url = links.build_absolute_url(store, build_steps_link(store), port)
    if store.is_server:
        return _show_url(url, browser)
    if _is_port_open(port):
        raise InputError(f"Port {port} is in use. Choose another with --port.")
    command = [sys.executable, "-m", "mlflow", "ui", "--host", LOOPBACK, "--port", str(port), "--workers", "1"]
    # The URI may hold a password, which a command line would show to other users.
    environment = os.environ | {"MLFLOW_BACKEND_STORE_URI": store.uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    try:
        while server.poll() is None and not _is_port_open(port):
            time.sleep(0.2)
        if server.poll() is None:
            links.save_port(store, port)
            _show_url(url, browser)
        last_line = ""
        for line in server.stderr:
            last_line = line.strip() or last_line
        raise ExecutionError(f"The MLflow UI stopped: {last_line}")
    except KeyboardInterrupt:
        return None
    finally:
        with suppress(psutil.Error):
            for process in (*server.children(recursive=True), server):
                process.terminate()
