"""The two papers' strategies, and random search as their baseline."""

from typing import Any

from pipeline.evolution.base import Proposal, SearchSpaceView, StoredObservation, Strategy, load_observations
from pipeline.settings import SearchSettings

MAX_CROSSOVER_ATTEMPTS = 64  # to find a child that is new and within the budget


class RandomSearch(Strategy):
    """Random sampling without replacement."""

    def propose_child(self) -> Proposal | None:
        return self.propose_random_child()


class Regularized(Strategy):
    """The 2020 paper's Algorithm 1: tournament selection, a one-gene mutation, and removal of the oldest member."""

    def __init__(self, settings: SearchSettings, space: SearchSpaceView, seed: int) -> None:
        super().__init__(settings, space, seed)
        self.population: list[StoredObservation] = []  # oldest first

    def propose_child(self) -> Proposal:
        if self.birth_count >= self.settings.population and self.population:
            tournament = self.random.choices(self.population, k=self.settings.sample)
            parent = max(tournament, key=lambda member: member.sort_key)
            indices = self.random.sample(self.mutable_indices, len(self.mutable_indices))
            mutants = (self.mutate_genes(parent.chromosome, [index]) for index in indices * 4)
            changed = (mutant for mutant in mutants if mutant != parent.chromosome)
            if parent.value is not None and (child := self.find_valid_chromosome(changed)):
                return Proposal(child, (parent.birth,))
        return Proposal(self.space.sample(self.random))

    def select_children_to_rescore(self) -> list[int]:
        oldest = self.birth_count - self.settings.population
        return [member.birth for member in self.population if member.birth >= oldest and member.value is not None]

    def record_observations(self, observations: list[StoredObservation]) -> None:
        super().record_observations(observations)
        latest = {item.birth: item for item in (*self.population, *observations)}
        self.population = [latest[birth] for birth in sorted(latest)[-self.settings.population :]]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"population": list(self.population)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.population = load_observations(state["population"])


class Genetic(Strategy):
    """The 2019 paper's algorithm: truncation selection, crossover, mutation, and random children in each generation."""

    def propose_child(self) -> Proposal:
        generation_size = self.settings.children_per_generation
        is_random = self.birth_count % generation_size >= generation_size - self.settings.newcomers
        if self.birth_count >= self.settings.population and self.elites and not is_random:
            for _ in range(MAX_CROSSOVER_ATTEMPTS):
                child = self._recombine_parents()
                if self.is_new(child.chromosome) and self.space.is_within_budget(child.chromosome):
                    return child
        return self.propose_random_child() or Proposal(self.space.sample(self.random))

    def _recombine_parents(self) -> Proposal:
        """Apply one-point crossover, which keeps a layer's genes together, then one mutation in expectation."""
        candidates = self.elites[: self.settings.parents]
        parents = self.random.sample(candidates, min(2, len(candidates)))
        crossover_index = self.random.randrange(1, max(2, len(self.space.genes)))
        chromosome = parents[0].chromosome[:crossover_index] + parents[-1].chromosome[crossover_index:]
        indices = [index for index in self.mutable_indices if self.random.random() * len(self.mutable_indices) < 1]
        return Proposal(self.mutate_genes(chromosome, indices), tuple(parent.birth for parent in parents))

    def select_children_to_rescore(self) -> list[int]:
        return self.get_best_indices(self.settings.parents)
