"""Each child as a nested run, logged once however often the search is resumed."""

import hashlib
import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from mlflow.entities import Metric, Param, Run, RunTag

from pipeline.errors import InputError
from pipeline.records.search import Child, SearchState
from pipeline.runtime.console import format_count
from pipeline.settings import COST_COLUMNS
from pipeline.tracking import links
from pipeline.tracking.retry import skip_if_denied
from pipeline.tracking.runs import StepRun
from pipeline.tracking.standings import (
    MUTABLE_METRICS,
    RANKED,
    SORT_KEY,
    Standing,
    compute_initial_standing,
    compute_standings,
)
from pipeline.tracking.store import TrackingStore
from pipeline.tracking.tags import CHILD, DESCRIPTION, RUN_NAME, SEARCH, STATUS, USER

PARENT_RUN = "mlflow.parentRunId"


class ChildReference(NamedTuple):
    birth: int
    chromosome: str
    search_run_id: str


@dataclass(slots=True)
class _ChildRun:
    run_id: str
    start_time: int
    is_complete: bool
    standing: Standing  # as logged


def _make_key(child: Child) -> str:
    return f"{child.birth}-{hashlib.sha256(repr((child.chromosome, child.fitness)).encode()).hexdigest()[:8]}"


def _get_birth(run: Run) -> int:
    return int(run.data.tags[CHILD].partition("-")[0])


def _format_name(child: Child, status: str) -> str:
    size = f"{format_count(child.macs)} MACs" if child.macs else "infeasible"
    return f"#{child.birth}{'' if status == RANKED else f' {status},'} gen {child.generation}, {size}"


def _read_child_run(run: Run) -> _ChildRun:
    metrics = {
        key: value for key, value in run.data.metrics.items() if key in MUTABLE_METRICS and not math.isnan(value)
    }
    standing = Standing(run.data.tags.get(STATUS, ""), metrics)
    return _ChildRun(run.info.run_id, run.info.start_time, run.info.status != "RUNNING", standing)


def _find_child_runs(store: TrackingStore, lineage: str, all_experiments: bool = False) -> Iterator[Run]:
    """Deleted runs are included, so that a resume does not log them again."""
    return store.find_runs({SEARCH: lineage, CHILD: None}, all_experiments, include_deleted=True)


def has_later_children(store: TrackingStore, state: SearchState) -> bool:
    """Return whether the lineage of `state` has logged children that are not in its history."""
    return any(_get_birth(run) >= len(state.history) for run in _find_child_runs(store, state.id, all_experiments=True))


def get_child_reference(store: TrackingStore, run_id: str) -> ChildReference:
    run = store.get_run(run_id)
    if CHILD not in run.data.tags or "chromosome" not in run.data.params:
        raise InputError(f"Run {run_id} is not a child of a search. For a search's winner, use --search.")
    return ChildReference(_get_birth(run), run.data.params["chromosome"], run.data.tags[PARENT_RUN])


def find_child_run(store: TrackingStore, lineage: str, chromosome: str, name: str) -> Run | None:
    """Return the run of the child with `chromosome`: the one that `name` refers to, or else the ranked one."""
    filter_string = f"tags.`{SEARCH}` = '{lineage}' and params.chromosome = '{chromosome}'"
    runs = store.client.search_runs([store.experiment_id], filter_string, order_by=[f"metrics.{SORT_KEY} DESC"])
    children = [run for run in runs if CHILD in run.data.tags]
    return max(children, key=lambda run: name == f"Child {_get_birth(run)}", default=None)


class ChildLogger:
    def __init__(self, run: StepRun, state: SearchState) -> None:
        self.run, self.client, self.lineage, self.space = run, run.client, state.id, state.make_space()
        self.child_runs: dict[str, _ChildRun] = {}
        self.needs_reload = bool(state.history)  # whether the store may hold runs that `child_runs` lacks
        self.logged_count = 0

    def get_run_id(self, child: Child) -> str:
        return self.child_runs[_make_key(child)].run_id

    def log_children(self, state: SearchState) -> None:
        if self.needs_reload:
            runs = _find_child_runs(self.run.store, self.lineage)
            self.child_runs = {run.data.tags[CHILD]: _read_child_run(run) for run in runs}
        self.needs_reload = True  # until the loop ends: a request that fails may still have created a run
        for child in state.history[self.logged_count :]:
            key = _make_key(child)
            if key not in self.child_runs:
                self.child_runs[key] = self._create_run(child, key, compute_initial_standing(state, child))
            if not self.child_runs[key].is_complete:
                with self._skip_if_denied():
                    self._complete_run(state, child, self.child_runs[key])
            self.logged_count += 1
        self.needs_reload = False

    def _skip_if_denied(self) -> AbstractContextManager[None]:
        return skip_if_denied(self.run.store, "Deleted or read-only child runs are not updated")

    def _create_run(self, child: Child, key: str, standing: Standing) -> _ChildRun:
        store = self.run.store
        pages = {"Leaderboard": links.build_view_link(store, self.lineage)}
        tags = {PARENT_RUN: self.run.id, USER: store.user, SEARCH: self.lineage, CHILD: key, STATUS: standing.status}
        tags |= {DESCRIPTION: links.format_description(pages)}
        tags |= {"eblock.failure": child.failure} if child.failure else {}
        info = self.client.create_run(
            store.experiment_id, tags=tags, run_name=_format_name(child, standing.status)
        ).info
        return _ChildRun(info.run_id, info.start_time, is_complete=False, standing=standing)

    def _complete_run(self, state: SearchState, child: Child, child_run: _ChildRun) -> None:
        params = {
            "chromosome": self.space.format_chromosome(child.chromosome),
            "parents": ",".join(map(str, child.parents)) or "-",
        }
        traits = self.space.get_traits(child.chromosome) if child.macs else {}
        values = {"fitness": child.fitness}  # MLflow's parallel-coordinates plot opens on the first metric
        values |= child.model_dump(include={"generation", *COST_COLUMNS.values()}, exclude_none=True)
        if state.settings.objective.weights and not child.failure:
            values["objective"] = state.compute_objective(child, child.fitness)
        initial_metrics = compute_initial_standing(state, child).metrics
        # A fixed timestamp makes a repeated request idempotent.
        metrics = [Metric(name, value, child_run.start_time, 0) for name, value in (values | initial_metrics).items()]
        self.client.log_batch(child_run.run_id, metrics, [Param(k, str(v)) for k, v in (params | traits).items()])
        self.client.set_terminated(child_run.run_id, "FAILED" if child.failure and child.macs else "FINISHED")
        child_run.is_complete, child_run.standing = True, child_run.standing._replace(metrics=initial_metrics)

    def update_standings(self, state: SearchState) -> None:
        """Log what has changed. MLflow cannot delete a metric, so one that no longer applies becomes NaN."""
        timestamp = int(time.time() * 1000)
        for child, standing in zip(state.history, compute_standings(state), strict=True):
            child_run = self.child_runs[_make_key(child)]
            if standing == (logged := child_run.standing):
                continue
            values = dict.fromkeys(logged.metrics, math.nan) | standing.metrics
            metrics = [
                Metric(name, value, timestamp, state.generation)
                for name, value in values.items()
                if value != logged.metrics.get(name)
            ]
            tags = [RunTag(STATUS, standing.status), RunTag(RUN_NAME, _format_name(child, standing.status))]
            with self._skip_if_denied():
                self.client.log_batch(child_run.run_id, metrics, tags=tags if standing.status != logged.status else [])
            child_run.standing = standing
