"""The children of a search, its state, and the ranking and Pareto front that follow from them."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean
from typing import Any

from pydantic import BaseModel, ConfigDict

from pipeline.records.dataset import DatasetInfo
from pipeline.records.pretrained import PretrainedWeights
from pipeline.records.training import TrainingStates
from pipeline.settings import COST_COLUMNS, Settings
from pipeline.spaces import Chromosome, Space, make_space

FAILED_FITNESS = -1.0


class Child(BaseModel):
    model_config = ConfigDict(frozen=True)

    birth: int  # its index in the history
    generation: int
    chromosome: Chromosome
    parents: tuple[int, ...]
    param_count: int | None = None  # costs are those of the final network, and None if it is infeasible
    macs: int | None = None
    latency_ms: float | None = None
    flash_bytes: int | None = None  # of the `tflite-int8` file; None in a history from format version 1
    ram_bytes: int | None = None
    fitness: float = FAILED_FITNESS
    failure: str | None = None
    final_fitness: float | None = None
    finalist_accuracy: float | None = None

    def get_cost(self, name: str) -> float:
        """Return the cost that the key `name` of a budget or an objective refers to."""
        return getattr(self, COST_COLUMNS[name])


class SearchPhase(StrEnum):
    EVOLUTION = "evolution"
    FINAL_SCORING = "final_scoring"
    FINALISTS = "finalists"
    FINISHED = "finished"


class SearchState(BaseModel):
    id: str  # constant across resumes
    settings: Settings  # with the defaults that the budget determined and the lengths that `--minutes` chose
    data: DatasetInfo
    is_warm_start: bool = False
    shares_weights: bool  # whether children inherit weights, so that later ones score higher
    supports_rescoring: bool  # whether children are scored together, on one version of the bank
    fitness_is_accuracy: bool = True
    phase: SearchPhase = SearchPhase.EVOLUTION
    history: list[Child] = []
    generation: int = 0  # the number of complete generations
    last_improved_generation: int = 0
    steps: int = 0  # of the bank, and of the standalone trainings that have ended
    seconds: float = 0.0
    hardware: str = ""
    stop_reason: str | None = None
    winner: int | None = None  # a birth
    best_founder: int | None = None  # a birth: the winner if it is a founder, else the founder with the best fitness
    finalist_count: int | None = None  # as a deadline allowed; None for `finalists.count`
    skips_evolution: bool = False  # whether a deadline reduced the search to its first founder

    def make_space(self) -> Space:
        return make_space(self.settings, self.data.shape, len(self.data.classes))

    def count_finalists(self) -> int:
        return self.settings.finalists.count if self.finalist_count is None else self.finalist_count

    def update_child(self, birth: int, **fields: Any) -> None:
        self.history[birth] = self.history[birth].model_copy(update=fields)

    def compute_objective(self, child: Child, accuracy: float) -> float:
        return accuracy - self.settings.objective.compute_cost_penalty(child)

    def compute_fitness_key(self, child: Child) -> list[float]:
        """Return the objectives on the final fitness and on the fitness. Greater is better."""
        return [self._compute_optional_objective(child, score) for score in (child.final_fitness, child.fitness)]

    def _compute_optional_objective(self, child: Child, score: float | None) -> float:
        return -math.inf if score is None else self.compute_objective(child, score)

    def select_eligible_children(self) -> list[Child]:
        """Return the children that have a fitness and are within the budget by their latest measurement."""
        limits = self.settings.budget.limits.items()
        scored = (child for child in self.history if not child.failure)
        return [child for child in scored if all(child.get_cost(name) <= limit for name, limit in limits)]

    def rank_children(self) -> list[Child]:
        """Return one eligible child for each chromosome, best first.

        After the winner, the order is by the objective on finalist accuracy, then final fitness, then fitness.
        """

        def get_sort_key(child: Child) -> list[float]:
            finalist_objective = self._compute_optional_objective(child, child.finalist_accuracy)
            return [child.birth == self.winner, finalist_objective, *self.compute_fitness_key(child)]

        best: dict[Chromosome, Child] = {}
        for child in sorted(self.select_eligible_children(), key=get_sort_key, reverse=True):
            best.setdefault(child.chromosome, child)
        return list(best.values())

    def rank_by_fitness(self) -> list[Child]:
        """As `rank_children`, but the winner and the finalists' accuracy only break ties."""
        return sorted(self.rank_children(), key=self.compute_fitness_key, reverse=True)

    def find_pareto_front(self) -> list[Child]:
        """Return the children that no child of equal or lower primary cost beats, cheapest first."""
        children = self.select_eligible_children()
        if rescored := [child for child in children if child.final_fitness is not None]:
            return self._select_undominated(rescored, lambda child: child.final_fitness or 0)
        if not self.supports_rescoring:
            return self._select_undominated(children, lambda child: child.fitness)
        # Before the final scoring, fitness is comparable only within a generation.
        scores = defaultdict(list)
        for child in children:
            scores[child.generation].append(child.fitness)
        means = {generation: fmean(values) for generation, values in scores.items()}
        return self._select_undominated(children, lambda child: child.fitness - means[child.generation])

    def _select_undominated(self, children: list[Child], get_score: Callable[[Child], float]) -> list[Child]:
        front: list[Child] = []
        cost_name = self.settings.primary_cost
        for child in sorted(children, key=lambda child: (child.get_cost(cost_name), -get_score(child))):
            if not front or get_score(child) > get_score(front[-1]):
                front.append(child)
        return front


@dataclass
class SearchCheckpoint:
    """All that a search needs to resume."""

    state: SearchState
    pending_children: list[Child] = field(default_factory=list)  # of the current generation
    latencies: dict[str, float] = field(default_factory=dict)  # in ms, by formatted chromosome
    strategy_state: dict[str, Any] | None = None
    evaluator_state: dict[str, Any] | None = None
    trainings: TrainingStates = field(default_factory=dict)
    entries: dict[str, Any] = field(default_factory=dict)  # the bank's tensors
    pretrained: PretrainedWeights = field(default_factory=PretrainedWeights)

    def reopen_search(self) -> None:
        """Discard the final scores, the finalists and the winner, so that more generations can follow."""
        state = self.state
        state.phase, state.stop_reason, state.winner = SearchPhase.EVOLUTION, None, None
        state.best_founder, state.finalist_count, state.skips_evolution = None, None, False
        state.last_improved_generation = state.generation
        for child in state.history:
            state.update_child(child.birth, final_fitness=None, finalist_accuracy=None)
        self.trainings.clear()
        if self.evaluator_state:
            self.evaluator_state["results"] = {}
