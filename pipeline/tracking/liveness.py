"""Whether the process behind a run is still alive."""

import time

import psutil
from mlflow.entities import Run

from pipeline.runtime.launcher import get_machine_id, is_process_alive
from pipeline.tracking.tags import HEARTBEAT, PROCESS, STATE

HEARTBEAT_TIMEOUT_SECONDS = 120  # after this, a run on another machine counts as dead
ended_run_ids: set[str] = set()  # of this process, which may have been unable to record their final state


def get_process_tag() -> str:
    process = psutil.Process()
    return f"{get_machine_id()} {process.pid} {process.create_time()}"


def is_local(run: Run) -> bool:
    return run.data.tags[PROCESS].startswith(f"{get_machine_id()} ")


def is_running(run: Run) -> bool:
    tags = run.data.tags
    if tags.get(STATE) != "running" or run.info.run_id in ended_run_ids:
        return False
    if is_local(run):
        _, pid, create_time = tags[PROCESS].rsplit(" ", 2)
        return is_process_alive(int(pid), float(create_time))
    return time.time() - float(tags[HEARTBEAT]) < HEARTBEAT_TIMEOUT_SECONDS


def get_effective_state(run: Run) -> str:
    """Return the state tag, or "interrupted" if the process was killed before it could update the tag."""
    state = run.data.tags[STATE]
    return "interrupted" if state == "running" and not is_running(run) else state


def describe_process(run: Run) -> str:
    machine_id, pid, _ = run.data.tags[PROCESS].rsplit(" ", 2)
    return f"process {pid} on {machine_id.partition('/')[0]}"
