"""Checkpoints as artifacts. Each is written to a local outbox first, and stays there until it is uploaded."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from mlflow.entities import Run
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from pipeline.errors import CorruptCheckpointError, InputError
from pipeline.runtime.cache import get_cache_directory
from pipeline.runtime.console import print_status
from pipeline.tracking.latest import describe_run
from pipeline.tracking.retry import skip_if_denied
from pipeline.tracking.store import TrackingStore, is_run_id
from pipeline.tracking.tags import LINEAGE, STEP

DIRECTORY_BY_STEP = {"search": "bank", "retrain": "checkpoint", "audit": "checkpoint"}
SUFFIX = ".safetensors"


def _get_outbox(run_id: str) -> Path:
    """Return a directory in the cache, or in the temporary directory if the cache is read-only."""
    with suppress(OSError):
        if os.access(directory := get_cache_directory("unsent"), os.W_OK):
            return directory / run_id
    return Path(tempfile.gettempdir()) / f"eblock-unsent-{run_id}"


def remove_outbox(run_id: str) -> None:
    shutil.rmtree(_get_outbox(run_id), ignore_errors=True)


def _list_uploaded(store: TrackingStore, run_id: str, directory: str) -> list[str]:
    return sorted(path for path in store.list_artifacts(run_id, directory) if path.endswith(SUFFIX))


class CheckpointManager:
    """Keeps a run's newest `keep_count` checkpoints (a number or "all"). Their names sort from old to new."""

    def __init__(self, store: TrackingStore, run_id: str, step: str, keep_count: int | str) -> None:
        self.store, self.run_id, self.directory = store, run_id, DIRECTORY_BY_STEP[step]
        self.expired = slice(0, -keep_count if isinstance(keep_count, int) else 0)
        self.can_prune = isinstance(keep_count, int)
        self.write_seconds = 0.0
        self.outbox = _get_outbox(run_id)
        self.staging_directory = self.outbox / "sending"
        self.outbox.mkdir(0o700, exist_ok=True)
        self.staging_directory.mkdir(exist_ok=True)
        self.repository = get_artifact_repository(store.get_run(run_id).info.artifact_uri)

    def save_checkpoint(self, name: str, write_file: Callable[[Path], None]) -> None:
        start_time = time.monotonic()
        write_file(self.outbox / name)
        self.write_seconds += time.monotonic() - start_time
        for path in sorted(self.outbox.glob(f"*{SUFFIX}"))[self.expired]:
            path.unlink(missing_ok=True)

    def upload_pending(self) -> None:
        """Each file is staged first, so that a newer one of the same name is not deleted after the upload."""
        self._upload_staged()
        for path in sorted(self.outbox.glob(f"*{SUFFIX}")):
            with suppress(FileNotFoundError):
                path.replace(self.staging_directory / path.name)
            self._upload_staged()

    def _upload_staged(self) -> None:
        for path in self.staging_directory.glob(f"*{SUFFIX}"):
            self.store.client.log_artifact(self.run_id, str(path), self.directory)
            self.can_prune = self.can_prune and self._prune_uploaded()
            path.unlink()

    def _prune_uploaded(self) -> bool:
        """Delete the expired checkpoints, and return whether the store permits that."""
        with skip_if_denied(self.store, "Old checkpoints cannot be deleted from the store, so all are kept"):
            for path in _list_uploaded(self.store, self.run_id, self.directory)[self.expired]:
                self.repository.delete_artifacts(path)
            return True
        return False


class _Checkpoint(NamedTuple):
    name: str
    recency: int  # among files of one name: 0 if uploaded, 1 if staged, 2 if in the outbox
    label: str
    opener: AbstractContextManager[Path]


def _iterate_checkpoints(store: TrackingStore, run: Run) -> Iterator[_Checkpoint]:
    """Yield the checkpoints of `run` and of the runs that it continues, from newest to oldest."""
    for ancestor in store.list_resume_chain(run):
        run_id = ancestor.info.run_id
        checkpoints = [
            _Checkpoint(Path(path).name, 0, f"runs:/{run_id}/{path}", store.download_artifact(run_id, path))
            for path in _list_uploaded(store, run_id, DIRECTORY_BY_STEP[run.data.tags[STEP]])
        ]
        for recency, pattern in enumerate(("sending/*", "*"), 1):
            paths = _get_outbox(run_id).glob(pattern + SUFFIX)
            checkpoints += [_Checkpoint(path.name, recency, str(path), nullcontext(path)) for path in paths]
        yield from sorted(checkpoints, key=lambda checkpoint: checkpoint[:2], reverse=True)


def has_checkpoint(store: TrackingStore, run: Run) -> bool:
    return any(_iterate_checkpoints(store, run))


def is_run_reference(reference: str) -> bool:
    return reference == "latest" or is_run_id(reference)


def load_checkpoint[T](
    store: TrackingStore, step: str, reference: str, read_file: Callable[[Path, str], T], for_resume: bool = False
) -> tuple[T, Run | None]:
    """Read a checkpoint given as a run id, `latest`, an artifact URI or a path. Also return its run, if known."""
    if is_run_reference(reference):
        run = store.resolve_step_run(step, reference, for_resume)
        return _read_newest_intact(store, run, read_file), run
    path = Path(reference).expanduser()
    with tempfile.TemporaryDirectory() as directory:
        if ":/" in reference and not path.exists():
            path, location = store.download_uri(reference, directory, "checkpoint"), reference
        else:
            location = path.resolve().as_posix()
        return read_file(_select_newest_file(path, reference), reference), find_run_of_location(store, location)


def find_run_of_location(store: TrackingStore, location: str) -> Run | None:
    """Return the run whose artifacts hold `location`, which is a `runs:/` URI or contains RUN_ID/artifacts."""
    match = re.search(r"^runs:/+([0-9a-f]{32})|([0-9a-f]{32})/artifacts\b", location)
    return store.find_run(match[1] or match[2]) if match else None


def find_run_of_lineage(store: TrackingStore, lineage: str) -> Run | None:
    """Return the newest run of `lineage`, which is the source of a checkpoint that was copied out of the store."""
    return next(store.find_runs({LINEAGE: lineage}, all_experiments=True, page_size=1), None)


def _read_newest_intact[T](store: TrackingStore, run: Run, read_file: Callable[[Path, str], T]) -> T:
    first_error = None
    for checkpoint in _iterate_checkpoints(store, run):
        try:
            with checkpoint.opener as path:
                return read_file(path, checkpoint.label)
        except CorruptCheckpointError as error:
            print_status(f"{error} Trying the previous checkpoint.")
            first_error = first_error or error
    step = run.data.tags[STEP]
    raise first_error or InputError(f"Run {describe_run(run)} has no checkpoint. Repeat its `eblock {step}`.")


def _select_newest_file(path: Path, label: str) -> Path:
    """Return `path` if it is a file, and else the newest checkpoint in that directory."""
    if path.is_file():
        return path
    if newest := max(path.glob(f"*{SUFFIX}"), default=None):
        return newest
    raise InputError(f"There is no run or checkpoint {label!r}. Give a run id, an artifact URI, a file or `latest`.")
