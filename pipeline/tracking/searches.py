"""The contents of a search's run: its history, curves, children and description."""

import math
import time
import uuid
from collections.abc import Callable
from functools import partial
from itertools import groupby
from statistics import fmean
from typing import TYPE_CHECKING

from mlflow.entities import Run

from pipeline.errors import InputError
from pipeline.records.search import SearchState
from pipeline.runtime.console import print_status
from pipeline.settings import COST_COLUMNS
from pipeline.storage.history import HISTORY_FILE, read_history, write_history
from pipeline.tracking import links
from pipeline.tracking.children import ChildLogger, has_later_children
from pipeline.tracking.liveness import is_running
from pipeline.tracking.runs import StepRun
from pipeline.tracking.store import TrackingStore
from pipeline.tracking.tasks import TaskLogger
from pipeline.tracking.views import save_leaderboard

if TYPE_CHECKING:
    from pipeline.search import Search

# The history file and the standings cover all children, so the interval between uploads grows with their number.
HISTORY_SECONDS_PER_CHILD = 0.02


def load_state(store: TrackingStore, run: Run) -> SearchState:
    for ancestor in store.list_resume_chain(run):
        if HISTORY_FILE in store.list_artifacts(ancestor.info.run_id):
            with store.download_artifact(ancestor.info.run_id, HISTORY_FILE) as path:
                return read_history(path)
    raise InputError(f"Search {run.info.run_id} has logged no history. Give another search's id with --search.")


def branch_if_outdated(store: TrackingStore, state: SearchState, followed_run: Run | None) -> bool:
    """Give `state` a new lineage if its search went past this bank, and return whether it did.

    `followed_run` is the run whose newest bank was asked for. While it is alive, its lineage refuses the resume.
    """
    if (followed_run and is_running(followed_run)) or not has_later_children(store, state):
        return False
    state.id = uuid.uuid4().hex
    print_status(f"The search went past generation {state.generation}, so this is a branch with its own leaderboard.")
    return True


def format_winner(state: SearchState) -> str:
    """Name the winner and the score that chose it, in the number format of the report."""
    child = state.history[state.winner or 0]
    if child.finalist_accuracy is not None:
        score = f"successive halving, with finalist accuracy {child.finalist_accuracy:.2%}"
    elif child.final_fitness is not None:
        score = f"final fitness {child.final_fitness:.2%}"
    elif state.fitness_is_accuracy:
        score = f"fitness {child.fitness:.2%}"
    else:
        score = f"fitness {child.fitness:.3f} (a linear probe's R²)"
        if state.rank_by_fitness()[0] != child and child.birth == state.best_founder:
            score += ", as the best founder: no mutant leads it by more than the probe's noise"
    penalty = ", less the objective's cost penalty" if state.settings.objective.weights else ""
    return f"Winner: child {child.birth}, chosen by {score}{penalty}"


class SearchLogger(TaskLogger):
    def __init__(self, run: StepRun, search: "Search") -> None:
        self.run, self.store, self.state = run, run.store, search.state
        self.keep_count = search.settings.search.keep_banks
        self.requires_idle_uploader = search.constrained_space.measures_latency
        self.children = ChildLogger(run, self.state)
        self.start_time: float | None = None
        self.plotted_count, self.best_fitness = 0, -math.inf
        self.history_upload_time = -math.inf

    def format_progress(self) -> str:
        state, settings = self.state, self.state.settings.search
        if state.stop_reason:
            return "choosing the winner"
        best = max((child.fitness for child in state.history[-settings.population :]), default=None)
        return f"generation {state.generation + 1} of {settings.generations}" + (
            f", fitness {best:.3f}" if best else ""
        )

    def prepare_upload(self, is_final: bool) -> Callable[[], None]:
        state = self.state
        self.start_time = self.start_time or time.monotonic() - state.seconds
        state.seconds = time.monotonic() - self.start_time
        snapshot = state.model_copy(update={"history": list(state.history)})
        return partial(self._log_state, snapshot, is_final)

    def _log_state(self, state: SearchState, is_final: bool) -> None:
        self.children.log_children(state)
        self._log_curves(state)
        if is_final and state.winner is not None:
            self._log_winner(state)
        if is_final or time.monotonic() - self.history_upload_time > HISTORY_SECONDS_PER_CHILD * len(state.history):
            with self.store.upload_artifact(self.run.id, HISTORY_FILE) as path:
                write_history(path, state)
            self.children.update_standings(state)
            save_leaderboard(self.store, state)
            self.run.set_description(self._format_description(state))
            self.history_upload_time = time.monotonic()

    def _log_curves(self, state: SearchState) -> None:
        points, best = [], self.best_fitness
        for generation, children in groupby(state.history[self.plotted_count :], lambda child: child.generation):
            if scores := [child.fitness for child in children if not child.failure]:
                best = max(best, *scores)
                points += [("best_fitness", best, generation), ("mean_fitness", fmean(scores), generation)]
        self.run.log_curves(points)
        self.plotted_count, self.best_fitness = len(state.history), best

    def _log_winner(self, state: SearchState) -> None:
        winner = state.history[state.winner or 0]
        self.run.log_params({"winner.chromosome": state.make_space().format_chromosome(winner.chromosome)})
        winner_run_id = self.children.get_run_id(winner)
        self.run.set_tags({"eblock.winner_run": winner_run_id, "eblock.stop_reason": state.stop_reason})
        metrics = winner.model_dump(include={"fitness", "final_fitness", "finalist_accuracy", *COST_COLUMNS.values()})
        self.run.log_metrics({f"winner.{name}": value for name, value in metrics.items()})
        self.run.log_metrics({"children": len(state.history), "seconds": state.seconds, "steps": state.steps})

    def _format_description(self, state: SearchState) -> str:
        top_run_ids = [self.children.get_run_id(child) for child in state.rank_children()[:10]]
        pages = {
            "Leaderboard": links.build_view_link(self.store, state.id),
            "Winner": None if state.winner is None else links.build_run_link(self.store, top_run_ids[0]),
            "Compare the top ten": links.build_comparison_link(self.store, top_run_ids) if top_run_ids else None,
            "All searches": links.build_searches_link(self.store),
        }
        paragraphs = [
            f"{len(state.history)} children of the {state.settings.space.kind} space"
            f" on {links.escape_markdown(state.data.name)},"
            f" after {state.generation} of {state.settings.search.generations} generations."
        ]
        if state.winner is not None:
            paragraphs.insert(0, f"{format_winner(state)}.")
            paragraphs.append(f"Next: `eblock retrain --search {self.run.id}`")
        return links.format_description(pages | self.run.source_links, *paragraphs)
