"""The views of a search's history that the page shows: scores, periods, failures and the best child's lineage."""

from collections import Counter
from functools import cached_property
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from pipeline.architecture import get_backbone
from pipeline.evolution import find_founders
from pipeline.records.search import Child, SearchState
from pipeline.report.style import MISSING, format_percent
from pipeline.settings import COST_COLUMNS
from pipeline.spaces.constrained import ConstrainedSpace

TraitValue = int | float | str
LISTED_FAILURE_COUNT = 3


class Ancestor(NamedTuple):
    child: Child
    changes: list[tuple[str, TraitValue, TraitValue]]  # trait, the parent's value, the child's value


class History:
    def __init__(self, state: SearchState) -> None:
        self.state, self.space = state, state.make_space()
        self.scored = [child for child in state.history if not child.failure]
        self.ranking, self.front = state.rank_children(), state.find_pareto_front()
        self.best = self.ranking[0] if self.ranking else None  # the winner, once there is one
        self.is_rescored = any(child.final_fitness is not None for child in self.scored)
        self.awaits_rescoring = state.supports_rescoring and not self.is_rescored
        self.uses_probe = not state.fitness_is_accuracy  # its fitness is an R², not an accuracy
        self.cost_column = COST_COLUMNS[state.settings.primary_cost]
        self.cost_limit = state.settings.budget.limits.get(state.settings.primary_cost)

    @cached_property
    def founders(self) -> list[Child]:
        """The first children, which are regular networks and not random ones."""
        settings = self.state.settings
        space = ConstrainedSpace(self.space, settings.budget, settings.objective, lambda _: 0.0)
        children = self.state.history[: len(find_founders(settings.search, space))]
        if not (children and space.measures_latency):
            return children
        # The measured latencies may have excluded some founders, whose births then went to random children.
        regular = set(chain.from_iterable(self.space.list_regular_chromosomes()))
        return [child for child in children if child.chromosome in regular]

    def find_backbone(self, chromosome: str) -> str | None:
        return get_backbone(self.space.decode_chromosome(self.space.split_genes(chromosome)))

    def format_fitness(self, fitness: float | None) -> str:
        if self.uses_probe:
            return MISSING if fitness is None else f"{fitness:.3f}"
        return format_percent(fitness)

    def is_winner(self, chromosome: str) -> bool:
        winner = self.state.winner
        return winner is not None and self.format_chromosome(self.state.history[winner]) == chromosome

    def format_network_name(self, chromosome: str) -> str:
        if self.is_winner(chromosome):
            return f"Winner, child {self.state.winner}"
        genes = self.space.split_genes(chromosome)
        child = next((child for child in self.ranking + self.state.history if child.chromosome == genes), None)
        return f"Child {child.birth}" if child else f"Chromosome {chromosome}"

    def get_score(self, child: Child) -> float | None:
        """Return the final fitness if the search has final scores, and otherwise the fitness at birth."""
        return child.final_fitness if self.is_rescored else child.fitness

    def get_traits(self, child: Child) -> dict[str, TraitValue]:
        return self.space.get_traits(child.chromosome)

    def format_chromosome(self, child: Child) -> str:
        return self.space.format_chromosome(child.chromosome)

    def split_periods(self, max_count: int) -> list[list[Child]]:
        """Split the scored children into at most `max_count` periods of whole generations."""
        generations = [list(children) for _, children in groupby(self.scored, lambda child: child.generation)]
        periods = np.array_split(range(len(generations)), min(max_count, len(generations))) if generations else []
        return [[child for index in period for child in generations[index]] for period in periods]

    def count_failures(self) -> list[tuple[str, int]]:
        """Return the most frequent reasons for which a child is not ranked, with their counts."""
        eligible = {child.birth for child in self.state.select_eligible_children()}
        excluded = (child for child in self.state.history if child.birth not in eligible)
        reasons = Counter(child.failure or "over the latency budget when measured again" for child in excluded)
        return reasons.most_common(LISTED_FAILURE_COUNT)

    def trace_lineage(self) -> list[Ancestor]:
        """Return the best child's ancestors, oldest first, then itself. Of two parents, follow the more similar."""
        lineage, child = [], self.best
        while child:
            parents = (self.state.history[birth] for birth in child.parents)
            edges = [(parent, self._list_changes(parent, child)) for parent in parents if not parent.failure]
            parent, changes = min(edges, key=lambda edge: len(edge[1])) if edges else (None, [])
            lineage.append(Ancestor(child, changes))
            child = parent
        return lineage[::-1]

    def _list_changes(self, parent: Child, child: Child) -> list[tuple[str, TraitValue, TraitValue]]:
        traits = self.get_traits(child)
        return [(name, value, traits[name]) for name, value in self.get_traits(parent).items() if value != traits[name]]
