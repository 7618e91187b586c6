"""A step's MLflow run, whose state is correct however the step ends."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import PurePath
from typing import Any

from mlflow.entities import Metric, Param, Run, RunTag

from pipeline.errors import ExecutionError, InputError, is_disk_full
from pipeline.runtime.console import print_status
from pipeline.runtime.signals import defer_interrupt, handle_signals
from pipeline.settings import Settings
from pipeline.settings.files import flatten_settings
from pipeline.tracking import liveness
from pipeline.tracking.retry import call_with_retry, skip_if_denied
from pipeline.tracking.store import TrackingStore
from pipeline.tracking.tags import (
    DESCRIPTION,
    HEARTBEAT,
    LINEAGE,
    LOGIN,
    MAIN_RUN,
    PROCESS,
    REJECTED,
    RUN_NAME,
    SOURCE,
    STATE,
    STEP,
    USER,
)

STATUS_BY_STATE = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
RESULT_ARTIFACT = "result.json"
_current_run: ContextVar["StepRun | None"] = ContextVar("current_run", default=None)


class StepRun:
    """`start_run` creates the MLflow run, unless `mlflow run` did. A nested step shares its caller's store."""

    def __init__(self, step: str, caller: "StepRun | None") -> None:
        self.store: TrackingStore = caller.store if caller else TrackingStore()
        self.client, self.step = self.store.client, step
        self.main_run: StepRun | None = caller and (caller if caller.step == "run" else caller.main_run)
        self.id = "" if caller else self.store.launcher_run_id or ""
        self.has_checkpoint = False
        self.source_links: dict[str, str] = {}  # by title, to the runs that this one came from
        self.store.check_experiment()
        if self.id:
            self.start_run()

    def start_run(self, name: str | None = None, tags: Mapping[str, Any] | None = None) -> None:
        """Create the run, or update its name and tags. Also close the runs of processes that were killed here."""
        tags = {
            STEP: self.step,
            STATE: "running",
            USER: self.store.user,
            LOGIN: self.store.login,
            PROCESS: liveness.get_process_tag(),
            HEARTBEAT: time.time(),
            MAIN_RUN: self.main_run and self.main_run.id,
            **(tags or {}),
        }
        if self.id:
            self.set_tags(tags)
        else:
            call_with_retry(self.store, lambda: self._create_run(tags))
        if name:
            self.set_name(name)
        if self.id not in self.store.open_run_ids:
            self.store.open_run_ids.add(self.id)
            for other in list(self.store.find_runs({STATE: "running"})):
                if liveness.is_local(other) and not liveness.is_running(other):
                    self._close_dead_run(other)

    def log_settings(self, settings: Settings, omitted_keys: tuple[str, ...] = ()) -> None:
        """Top-level keys get a prefix, because `mlflow run` has logged its own `seed`, and a param cannot change."""
        values = {key: value for key, value in flatten_settings(settings).items() if key not in omitted_keys}
        self.log_params({key if "." in key else f"run.{key}": value for key, value in values.items()})

    def record_start(self, data_source: str | None = None) -> None:
        """Create the run before any slow work, so that it is the user's latest work even if the process is killed."""
        self.start_run(f"{self.step} {PurePath(data_source or '').name}".strip(), {SOURCE: data_source})

    def _create_run(self, tags: Mapping[str, Any]) -> None:
        with defer_interrupt():
            run = self.client.create_run(self.store.experiment_id, tags=_format_values(tags), run_name=self.step)
            self.id = run.info.run_id

    def claim_lineage(self, lineage: str) -> None:
        """Become the only live run of `lineage`, and close its dead runs."""
        with self.store.create_lock(lineage):
            self.set_tags({LINEAGE: lineage})
            for other in list(self.store.find_runs({LINEAGE: lineage, STATE: "running"}, all_experiments=True)):
                if other.info.run_id == self.id:
                    continue
                if liveness.is_running(other):
                    self.client.delete_tag(self.id, LINEAGE)
                    raise InputError(
                        f"This {self.step} is still running as run {other.info.run_id}"
                        f" ({liveness.describe_process(other)}). Stop it first. If that machine is down, try again"
                        f" in {liveness.HEARTBEAT_TIMEOUT_SECONDS} seconds."
                    )
                steps = self.store.find_runs({MAIN_RUN: other.info.run_id, STATE: "running"}, all_experiments=True)
                for dead_run in [*steps, other]:
                    self._close_dead_run(dead_run)

    def _close_dead_run(self, run: Run) -> None:
        with skip_if_denied(self.store, f"The dead run {run.info.run_id} could not be marked as interrupted"):
            self.set_state("interrupted", run.info.run_id)

    def set_tags(self, tags: Mapping[str, Any]) -> None:
        self.client.log_batch(self.id, tags=[RunTag(*pair) for pair in _format_values(tags).items()])

    def log_params(self, params: Mapping[str, Any]) -> None:
        self.client.log_batch(self.id, params=[Param(*pair) for pair in _format_values(params).items()])

    def log_metrics(self, values: Mapping[str, float | None], step: int = 0) -> None:
        self.log_curves((key, value, step) for key, value in values.items() if value is not None)

    def log_curves(self, points: Iterable[tuple[str, float, int]]) -> None:
        timestamp = int(time.time() * 1000)
        if metrics := [Metric(key, value, timestamp, step) for key, value, step in points]:
            self.client.log_batch(self.id, metrics)

    def log_text(self, name: str, text: str) -> None:
        self.client.log_text(self.id, text, name)

    def log_result(self, result: dict[str, Any]) -> dict[str, Any]:
        """Store and return the step's result, so that a resumed `run` can skip the step."""
        self.log_text(RESULT_ARTIFACT, json.dumps(result, indent=1))
        return result

    def format_name(self, name: str) -> str:
        """Append the start of the run id, which tells repeated runs apart."""
        return f"{name[:200]} ({self.id[:6]})"

    def set_name(self, name: str) -> None:
        self.set_tags({RUN_NAME: self.format_name(name)})

    def set_description(self, markdown: str) -> None:
        self.set_tags({DESCRIPTION: markdown})

    def send_heartbeat(self) -> None:
        self.set_tags({HEARTBEAT: time.time()})
        if self.main_run:
            self.main_run.send_heartbeat()

    def set_state(self, state: str, run_id: str | None = None) -> None:
        """The tag is written last: if the process dies in between, a later step still finds and closes the run."""
        if run_id := run_id or self.id:
            self.client.set_terminated(run_id, STATUS_BY_STATE[state])
            self.client.set_tag(run_id, STATE, state)

    def record_failure(self, error: BaseException) -> None:
        """Set the final state. A run whose input was rejected before any work is deleted, if permitted."""
        is_rejected = isinstance(error, InputError) and self.id and not self.has_checkpoint
        if is_rejected:
            self.set_tags({REJECTED: True})
        self.set_state("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
        if is_rejected and self.id != self.store.launcher_run_id:
            self.client.delete_run(self.id)


def _format_values(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(value) for key, value in values.items() if value is not None}


def read_result(store: TrackingStore, run: Run) -> dict[str, Any] | None:
    """Return what `log_result` stored, if `run` is finished."""
    if run.data.tags[STATE] != "finished" or RESULT_ARTIFACT not in store.list_artifacts(run.info.run_id):
        return None
    with store.download_artifact(run.info.run_id, RESULT_ARTIFACT) as path:
        return json.loads(path.read_bytes())


@contextmanager
def open_step_run(step: str) -> Iterator[StepRun]:
    with handle_signals():
        run = StepRun(step, _current_run.get())
        token = _current_run.set(run)
        try:
            yield run
            run.set_state("finished")
        except BaseException as error:
            with suppress(Exception):  # the store may be the cause, and then a later step closes the run
                call_with_retry(run.store, partial(run.record_failure, error), get_deadline=lambda: 0)
            if run.has_checkpoint and not run.main_run:
                print_status(f"To resume: eblock {step} --resume {run.id}")
            if is_disk_full(error):
                raise ExecutionError(f"The disk is full ({error}). Free some space, then resume.") from error
            raise
        finally:
            _current_run.reset(token)
            run.store.open_run_ids.discard(run.id)
            liveness.ended_run_ids.add(run.id)
