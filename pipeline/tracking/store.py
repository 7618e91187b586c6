"""The tracking store: opening it, and finding runs and artifacts in it."""

import getpass
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import cast
from urllib.parse import unquote, urlsplit

import mlflow
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.entities import PagedList
from mlflow.tracking.fluent import _get_experiment_id

from pipeline.errors import InputError
from pipeline.runtime.console import print_status, redact_credentials
from pipeline.runtime.process import freeze_new_objects
from pipeline.runtime.signals import defer_interrupt
from pipeline.tracking.latest import describe_run, format_next_command, select_latest_run
from pipeline.tracking.retry import RetryingClient, call_with_retry, is_transient
from pipeline.tracking.tags import (
    BRANCH,
    LINEAGE,
    LOGIN,
    MAIN_RUN,
    REJECTED,
    RESUMED_FROM,
    SEARCH,
    SEARCH_RUN,
    STATE,
    STEP,
    USER,
)


def is_run_id(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{32}", text))


def get_data_name(run: Run) -> str | None:
    return run.inputs.dataset_inputs[0].dataset.name if run.inputs and run.inputs.dataset_inputs else None


def _add_article(noun: str) -> str:
    return f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"


def _get_tracking_uri() -> str:
    """Move a server's credentials from the URI to the environment, as MLflow quotes the URI in messages."""
    uri = mlflow.get_tracking_uri()
    parts = urlsplit(uri)
    if parts.scheme in ("http", "https") and parts.password is not None:
        os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(parts.username or "")
        os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(parts.password)
        uri = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        mlflow.set_tracking_uri(uri)
    return uri


def _iterate_pages[T](fetch_page: Callable[..., PagedList[T]]) -> Iterator[T]:
    page = fetch_page(page_token=None)
    yield from page
    while page.token:
        page = fetch_page(page_token=page.token)
        yield from page


class TrackingStore:
    def __init__(self) -> None:
        self.uri = _get_tracking_uri()
        self.label = redact_credentials(self.uri)
        self.is_server = self.uri.startswith(("http://", "https://"))
        self.user, self.login = getpass.getuser(), os.environ.get("MLFLOW_TRACKING_USERNAME")
        self.has_responded = self.is_unavailable = False
        self.printed_warnings: set[str] = set()
        self.open_run_ids: set[str] = set()  # of the steps that are using this object
        self.launcher_run_id = os.environ.pop("MLFLOW_RUN_ID", None)  # the run that `mlflow run` created
        # A new database is corrupted by an interrupted or concurrent schema migration.
        with self.create_lock("open"), defer_interrupt(), freeze_new_objects():  # the client imports its back end
            self.client = cast(MlflowClient, RetryingClient(self, MlflowClient(self.uri)))
            if self.uri.startswith("sqlite"):
                from pipeline.tracking.relocation import relocate_artifacts  # a server needs no SQLAlchemy

                relocate_artifacts(self.uri, self.launcher_run_id)
        if self.launcher_run_id:  # its experiment overrides the variables that the launcher inherited
            self.experiment_id = self.client.get_run(self.launcher_run_id).info.experiment_id
            os.environ["MLFLOW_EXPERIMENT_ID"] = self.experiment_id
            os.environ.pop("MLFLOW_EXPERIMENT_NAME", None)

    @cached_property
    def experiment_id(self) -> str:
        """The id of the current experiment."""
        try:
            with defer_interrupt():
                return _get_experiment_id() or "0"
        except MlflowException as error:
            if is_transient(error):
                raise
            raise InputError(f"The experiment cannot be opened in {self.label}: {error.message}") from None

    def check_experiment(self) -> None:
        try:
            experiment = self.client.get_experiment(self.experiment_id)
            if experiment.lifecycle_stage == "active":
                return
            problem = (
                f"{experiment.name!r} is deleted. Restore it with `mlflow experiments restore -x {self.experiment_id}`"
            )
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            problem = f"with id {self.experiment_id} does not exist in {self.label}. Use another store"
        raise InputError(f"The experiment {problem}, or choose another experiment with MLFLOW_EXPERIMENT_NAME.")

    def create_lock(self, purpose: str) -> FileLock:
        """Return a lock among this user's processes on this machine."""
        key = hashlib.sha256(f"{self.user} {self.uri} {purpose}".encode()).hexdigest()[:24]
        return FileLock(Path(tempfile.gettempdir()) / f"eblock-{key}.lock")

    def find_runs(
        self,
        tags: Mapping[str, str | None],
        all_experiments: bool = False,
        page_size: int = 1000,
        include_deleted: bool = False,
    ) -> Iterator[Run]:
        """Yield the runs with `tags`, newest first, optionally from `all_experiments`. None matches any value."""
        if not all(re.fullmatch(r"[\w-]+", value) for value in tags.values() if value is not None):
            return  # no tag of ours has other characters, and they would need escaping
        filter_string = " and ".join(
            f"tags.`{key}` LIKE '%'" if value is None else f"tags.`{key}` = '{value}'" for key, value in tags.items()
        )
        if all_experiments:
            experiment_ids = [experiment.experiment_id for experiment in _iterate_pages(self.client.search_experiments)]
        else:
            experiment_ids = [self.experiment_id]
        view_type = ViewType.ALL if include_deleted else ViewType.ACTIVE_ONLY
        yield from _iterate_pages(partial(self.client.search_runs, experiment_ids, filter_string, view_type, page_size))

    def is_own_run(self, run: Run) -> bool:
        tags = run.data.tags
        return tags[LOGIN] == self.login if self.login and LOGIN in tags else tags.get(USER) == self.user

    def find_own_runs(self, tags: Mapping[str, str | None]) -> Iterator[Run]:
        """Yield this user's earlier runs in this experiment, newest first, except those with rejected input."""
        for run in self.find_runs(tags, page_size=50):
            if self.is_own_run(run) and REJECTED not in run.data.tags and run.info.run_id not in self.open_run_ids:
                yield run

    def find_run(self, run_id: str) -> Run | None:
        try:
            return self.client.get_run(run_id) if is_run_id(run_id) else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def get_run(self, run_id: str) -> Run:
        if run := self.find_run(run_id):
            return run
        raise InputError(
            f"There is no run {run_id!r} in {self.label}. A run id is 32 hex digits; `eblock ui` lists them."
        )

    def get_latest_run(self, *steps: str, for_resume: bool = False) -> Run:
        """Return and print this user's newest run of one of `steps`, unless newer work supersedes it."""
        self.check_experiment()
        run = select_latest_run(self.find_own_runs({STEP: None}), steps, for_resume)
        if run is None:
            raise InputError(
                f"You have no {steps[0]} run in this experiment of {self.label}. Begin with `eblock {steps[0]}`."
            )
        print_status(f"Latest {run.data.tags[STEP]}: {describe_run(run)}.")
        return run

    def resolve_step_run(self, step: str, run_id: str | None, for_resume: bool = False) -> Run:
        """Return a run of `step` by its id, by the id of the `run` that it is part of, or else the latest.

        An unfinished run stands for the run that resumed it. A retraining must be finished, unless `for_resume`.
        """
        run = self.get_latest_run(step, for_resume=for_resume) if run_id in (None, "latest") else self.get_run(run_id)
        if run.data.tags.get(STEP) == "run":
            run = self.find_step_of_main_run(self.follow_resumes(run), step) or run
        if run.data.tags.get(STEP) != step:
            kind = run.data.tags.get(STEP) or ("child" if SEARCH in run.data.tags else "foreign")
            raise InputError(f"Run {run_id} is {_add_article(kind)} run, and {_add_article(step)} run is needed.")
        run = self.follow_resumes(run)
        if step == "retrain" and run.data.tags[STATE] != "finished" and not for_resume:
            raise InputError(
                f"The retraining {describe_run(run)} has no model yet. {format_next_command(run)}"
                " To use an older model, give its URI or its retrain run id."
            )
        return run

    def follow_resumes(self, run: Run) -> Run:
        """Return `run` if it is finished, and else the newest run that continues it."""
        if run.data.tags[STATE] != "finished":
            for successor in self.find_runs({RESUMED_FROM: run.info.run_id, LINEAGE: None}, all_experiments=True):
                if BRANCH not in successor.data.tags and REJECTED not in successor.data.tags:
                    return self.follow_resumes(successor)
        return run

    def list_resume_chain(self, run: Run) -> list[Run]:
        """Return `run` and the runs that it continues, from newest to oldest."""
        source = None if BRANCH in run.data.tags else self.find_run(run.data.tags.get(RESUMED_FROM, ""))
        return [run, *(self.list_resume_chain(source) if source else [])]

    def find_step_of_main_run(self, main_run: Run, step: str) -> Run | None:
        """Return the newest run of `step` that is part of `main_run`, or of a `run` that it continues."""
        for ancestor in self.list_resume_chain(main_run):
            for run in self.find_runs({STEP: step, MAIN_RUN: ancestor.info.run_id}, all_experiments=True):
                if REJECTED not in run.data.tags:
                    return run
            if search := step == "search" and self.find_run(ancestor.data.tags.get(SEARCH_RUN, "")):
                return search  # it was finished already, and so was not run again
        return None

    def list_artifacts(self, run_id: str, directory: str | None = None) -> list[str]:
        return [entry.path for entry in self.client.list_artifacts(run_id, directory)]

    def download_uri(self, uri: str, directory: str, noun: str) -> Path:
        """Download a user's `uri` into `directory`. Errors call the artifact a `noun`."""
        download = partial(mlflow.artifacts.download_artifacts, uri, dst_path=directory, tracking_uri=self.uri)
        try:
            return Path(call_with_retry(self, download))
        except (MlflowException, OSError) as error:
            if is_transient(error):
                raise
            raise InputError(f"There is no {noun} {uri!r} in {self.label}: {error}") from None

    @contextmanager
    def download_artifact(self, run_id: str, path: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as directory:
            yield Path(self.client.download_artifacts(run_id, path, directory))

    @contextmanager
    def upload_artifact(self, run_id: str, name: str) -> Iterator[Path]:
        """Yield a temporary path, and upload the file that the block writes there."""
        with tempfile.TemporaryDirectory() as directory:
            yield Path(directory) / name
            self.client.log_artifact(run_id, str(Path(directory) / name))
