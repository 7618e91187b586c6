"""Starting a private Ray instance or connecting to a cluster, and allocating its cores or GPUs to workers."""

import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from pipeline.errors import ExecutionError, InputError

CONNECT_TIMEOUT_SECONDS = 5
HOST_SCRIPT = Path(__file__).with_name("host.py")
PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this keeps Ray on the loopback address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # otherwise any user of this machine could run code in it
    "RAY_worker_niceness": "0",
}


class WorkerAllocation(NamedTuple):
    """The number of workers, and the resources of each."""

    worker_count: int
    thread_count: int
    uses_gpu: bool


def allocate_workers(core_counts: list[int], gpu_count: int, worker_count: int | None, source: str) -> WorkerAllocation:
    """Give each worker one GPU if there are any, or else an equal number of cores on one node.

    `core_counts` has an entry for each node. `source` names the machine or the cluster in the error message.
    """
    max_workers = gpu_count or sum(core_counts)
    worker_count = max_workers if worker_count is None else worker_count
    if not 1 <= worker_count <= max_workers:
        raise InputError(
            f"There cannot be {worker_count} workers: each needs a {'GPU' if gpu_count else 'core'},"
            f" and {source} has {max_workers}. Set --workers to a number from 1 to {max_workers}."
        )
    if gpu_count:
        return WorkerAllocation(worker_count, max(1, sum(core_counts) // gpu_count), uses_gpu=True)
    counts = range(1, max(core_counts) + 1)
    thread_count = max(count for count in counts if sum(cores // count for cores in core_counts) >= worker_count)
    return WorkerAllocation(worker_count, thread_count, uses_gpu=False)


def allocate_cluster_workers(worker_count: int | None) -> WorkerAllocation:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpu_count = sum(int(node.get("GPU", 0)) for node in nodes)
    return allocate_workers([int(node.get("CPU", 0)) for node in nodes], gpu_count, worker_count, "the cluster")


@contextmanager
def start_private_ray(core_count: int, gpu_count: int) -> Iterator[str]:
    """Yield the address of a new Ray instance on loopback. Its own session shields it from signals to our group."""
    with patch.dict(os.environ, PRIVATE_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}):
        python_path = os.pathsep.join(filter(None, [str(HOST_SCRIPT.parents[2]), os.environ.get("PYTHONPATH")]))
        with subprocess.Popen(
            [sys.executable, "-P", HOST_SCRIPT, str(core_count), str(gpu_count)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": python_path},
            start_new_session=True,
        ) as host:
            assert host.stdout
            if not (address := host.stdout.readline().strip()):
                raise ExecutionError("Ray did not start; its reason is above. Without --workers, Ray is not needed.")
            yield address


def _require_listener(address: str) -> None:
    """Raise InputError if nothing accepts connections at `address`. Ray itself would retry for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.path:
            raise ValueError("write HOST:PORT or auto")
        socket.create_connection((parts.hostname, parts.port), CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(f"--ray-address {address} cannot be reached ({error}). Is the head node running?") from None


@contextmanager
def connect_to_ray(address: str) -> Iterator[None]:
    if address != "auto":
        _require_listener(address)
    # Ray has read the environment once already, when it was imported.
    os.environ.setdefault("RAY_py_gcs_connect_timeout_s", str(CONNECT_TIMEOUT_SECONDS))
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        # The driver uses its node's address, so it needs no network lookup.
        with patch.multiple(ray_constants, ENABLE_RAY_CLUSTER=False, NUM_REDIS_GET_RETRIES=1):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        cause = str(error.__cause__ or error).strip().splitlines()[-1]  # the lines before it are a traceback
        raise InputError(
            f"The Ray cluster at {address} cannot be joined ({cause})."
            " Run this on one of its nodes, with the same versions of Ray and Python."
        ) from None
    finally:
        if signal.getsignal(signal.SIGTERM) != sigterm_handler:  # Ray's handler exits, with no checkpoint
            signal.signal(signal.SIGTERM, sigterm_handler)
    try:
        yield
    finally:
        ray.shutdown()
