"""A script that keeps a private Ray running until its standard input closes: `host.py CPUS GPUS`.

It prints the address. It is a separate process so that it can clean up after a driver that was killed.
"""

import logging
import os
import shutil
import sys
import tempfile
from contextlib import suppress

import psutil
import ray
from ray._private.node import Node

# A Unix socket's path has at most 103 bytes on macOS. Our directory and Ray's session and socket names take up to 80.
MAX_TEMPORARY_ROOT_BYTES = 23


def make_session_directory() -> str:
    """Create a private directory whose path is short enough for Ray's sockets, in /tmp if TMPDIR is too long."""
    is_too_long = len(os.fsencode(tempfile.gettempdir())) > MAX_TEMPORARY_ROOT_BYTES
    return tempfile.mkdtemp(prefix="ray", dir="/tmp" if is_too_long and os.name == "posix" else None)


def run_private_ray(core_count: int, gpu_count: int) -> None:
    directory = os.environ["TMPDIR"] = make_session_directory()
    # Even with the dashboard and usage reports off, this server would query the clouds' metadata addresses.
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        ray.init(
            "local",
            num_cpus=core_count,
            num_gpus=gpu_count,
            resources={"TPU": 0},  # looking for TPUs also queries a metadata address
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=f"{directory}/r",  # Ray makes this one world-writable, so it must be inside a private one
        )
        print(ray.get_runtime_context().gcs_address, flush=True)
        sys.stdin.read()
    finally:
        processes = psutil.Process().children(recursive=True)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=1)
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    run_private_ray(*map(int, sys.argv[1:]))
    os._exit(0)  # Ray's exit hooks would wait for the killed processes
