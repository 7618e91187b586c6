"""Runs a search, a retraining or an audit with progress, checkpoints and background uploads."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from mlflow.entities import Run

from pipeline.data import PreparedDataset
from pipeline.runtime.console import print_status, show_progress
from pipeline.runtime.signals import EvaluationCancelled, defer_interrupt, is_stop_requested
from pipeline.settings import Settings
from pipeline.tracking import links
from pipeline.tracking.checkpoints import CheckpointManager, remove_outbox
from pipeline.tracking.datasets import ensure_data_run, log_input
from pipeline.tracking.runs import StepRun
from pipeline.tracking.tags import BRANCH, DATA_RUN, DIGEST, RESUMED_FROM, SEARCH, SEARCH_RUN, SOURCE, WARM_START
from pipeline.tracking.uploader import BackgroundUploader

FINAL_UPLOAD_TIMEOUT_SECONDS = 5  # after Ctrl-C or an error; a resume uploads the rest
IDLE_TIMEOUT_SECONDS = 30
LINK_TITLES = {SEARCH_RUN: "Search", DATA_RUN: "Data", RESUMED_FROM: "Resumed from", WARM_START: "Warm start"}


class ResumableTask(Protocol):
    @property
    def settings(self) -> Settings: ...

    @property
    def checkpoint_name(self) -> str: ...

    def write_checkpoint(self, path: Path) -> None: ...

    def run(self) -> Iterator[object]:
        """Yield whenever a checkpoint is possible, and a true value whenever one is required."""

    def get_progress(self) -> tuple[int, int]: ...


class TaskLogger:
    """What a task logs besides its checkpoints. This base class logs nothing."""

    keep_count: int | str = 2  # of checkpoints
    requires_idle_uploader = False  # whether the task measures latencies, which a concurrent upload would distort

    def format_progress(self) -> str:
        return ""

    def prepare_upload(self, is_final: bool) -> Callable[[], None]:
        """Take a snapshot before a checkpoint, and return the function that logs it in the upload thread."""
        return lambda: None


@dataclass
class TaskMetadata:
    name: str
    summary: str
    lineage: str
    dataset: PreparedDataset
    data_source: str
    resumed_from: Run | None = None
    is_branch: bool = False
    warm_start: Run | None = None
    search_lineage: str | None = None
    search_run_id: str | None = None
    deferred_keys: tuple[str, ...] = ()  # settings that a deadline still changes, so that they are logged at the end


def run_tracked_task(run: StepRun, task: ResumableTask, metadata: TaskMetadata, logger: TaskLogger) -> None:
    """Run `task` to its end and upload everything. A stop request raises KeyboardInterrupt after a checkpoint."""
    _start_task_run(run, task.settings, metadata)
    checkpoint_manager = CheckpointManager(run.store, run.id, run.step, logger.keep_count)
    with closing(BackgroundUploader(run.store, run.send_heartbeat)) as uploader:

        def save_checkpoint(is_final: bool) -> None:
            upload_logs = logger.prepare_upload(is_final)
            checkpoint_manager.save_checkpoint(task.checkpoint_name, task.write_checkpoint)
            run.has_checkpoint = (run.main_run or run).has_checkpoint = True

            def upload() -> None:
                checkpoint_manager.upload_pending()
                upload_logs()

            uploader.submit_upload(upload)
            if logger.requires_idle_uploader and not (is_final or run.store.is_unavailable):
                uploader.wait_until_idle(IDLE_TIMEOUT_SECONDS)

        try:
            _run_with_checkpoints(task, run.step.capitalize(), logger, save_checkpoint)
            uploader.flush()
        except BaseException:
            uploader.wait_until_idle(FINAL_UPLOAD_TIMEOUT_SECONDS)
            raise
    if metadata.deferred_keys:
        run.log_settings(task.settings)
    remove_outbox(run.id)
    if metadata.resumed_from and not metadata.is_branch:
        remove_outbox(metadata.resumed_from.info.run_id)
    run.log_metrics({"bookkeeping_seconds": checkpoint_manager.write_seconds + uploader.cpu_seconds})


def _start_task_run(run: StepRun, settings: Settings, metadata: TaskMetadata) -> None:
    dataset, data_run_id = metadata.dataset, ensure_data_run(run.store, metadata.dataset, metadata.data_source)
    source_ids = {
        SEARCH_RUN: metadata.search_run_id,
        DATA_RUN: data_run_id,
        RESUMED_FROM: metadata.resumed_from and metadata.resumed_from.info.run_id,
        WARM_START: metadata.warm_start and metadata.warm_start.info.run_id,
    }
    tags = {SEARCH: metadata.search_lineage, DIGEST: dataset.digest, SOURCE: metadata.data_source}
    run.start_run(metadata.name, source_ids | tags | {BRANCH: metadata.is_branch or None})
    run.log_settings(settings, metadata.deferred_keys)
    run.claim_lineage(metadata.lineage)
    log_input(run, dataset, data_run_id, "training" if run.step == "retrain" else run.step)
    run.source_links = {
        LINK_TITLES[tag]: links.build_run_link(run.store, run_id) for tag, run_id in source_ids.items() if run_id
    }
    run.set_description(links.format_description(run.source_links))
    if metadata.resumed_from:
        title = "Branch" if metadata.is_branch else "Resumed as"
        links.add_link(run.store, metadata.resumed_from.info.run_id, title, links.build_run_link(run.store, run.id))
    print_status(f"{run.step.capitalize()} {run.id}: {metadata.summary}")


def _run_with_checkpoints(
    task: ResumableTask, label: str, logger: TaskLogger, save_checkpoint: Callable[[bool], None]
) -> None:
    """Call `save_checkpoint(is_final)` at the start, when required, every `checkpoint_seconds`, and at the end."""
    with defer_interrupt(), show_progress(label) as update_progress:
        save_checkpoint(False)
        deadline = time.monotonic() + task.settings.checkpoint_seconds
        with suppress(EvaluationCancelled):
            for is_required in task.run():
                update_progress(*task.get_progress(), logger.format_progress())
                if is_stop_requested():
                    break
                if is_required or time.monotonic() > deadline:
                    save_checkpoint(False)
                    deadline = time.monotonic() + task.settings.checkpoint_seconds
        save_checkpoint(True)
