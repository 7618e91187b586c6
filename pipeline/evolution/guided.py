"""Guided mutation: generate many mutants, and propose those with the surrogate's highest upper confidence bound."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pipeline.evolution.base import (
    MAX_BUDGET_REJECTIONS,
    MIN_ELITE_CAPACITY,
    Observation,
    Proposal,
    SearchSpaceView,
    StoredObservation,
    Strategy,
    load_observations,
)
from pipeline.evolution.surrogate import DECISION_DECIMALS, GaussianProcessSurrogate
from pipeline.settings import SearchSettings
from pipeline.spaces import Chromosome

MAX_OBSERVATIONS = 320  # in the surrogate's training set
MUTANTS_PER_CHILD, MIN_MUTANTS, MAX_MUTANTS = 100, 300, 1000
MAX_MUTATED_GENES = 3  # under a binding budget, one gene can increase only if another decreases
UCB_COEFFICIENT = 1.0  # posterior standard deviations that are added to the mean


def find_founders(settings: SearchSettings, space: SearchSpaceView) -> Sequence[Chromosome]:
    """Return the first children of a search with `settings`, apart from random ones."""
    return space.founders if settings.founder and settings.strategy == "guided" else ()


class Guided(Strategy):
    def __init__(self, settings: SearchSettings, space: SearchSpaceView, seed: int) -> None:
        super().__init__(settings, space, seed)
        self.founders = find_founders(settings, space)
        self.initial_count = max(settings.population, len(self.founders))
        self.observations: list[StoredObservation] = []  # oldest first
        self.surrogate: GaussianProcessSurrogate | None = None  # derived from the observations, so it is not saved
        self.mutants: Iterator[Proposal] = iter(())

    def ask(self, count: int) -> list[Proposal]:
        # Lazy: a batch of mutants is generated only when the previous one is exhausted.
        batch_size = min(max(MIN_MUTANTS, MUTANTS_PER_CHILD * count), MAX_MUTANTS)
        batch_count = 2 + count // 50
        self.mutants = itertools.chain.from_iterable(self._select_mutants(batch_size) for _ in range(batch_count))
        return super().ask(count)

    def propose_child(self) -> Proposal | None:
        if founder := next(filter(self.is_new, self.founders), None) if self.birth_count < self.initial_count else None:
            return Proposal(founder)
        if self.birth_count < self.settings.population:
            return self.propose_random_child()
        return next(self.mutants, None) or self.propose_random_child()

    def _generate_mutants(self, count: int, surrogate: GaussianProcessSurrogate) -> dict[Chromosome, int]:
        """Map up to `count` new feasible mutants to their parents, which are drawn with weight 1 / rank."""
        population = self.elites[: self.settings.population]
        weights = [1 / rank for rank in range(1, len(population) + 1)]
        parents: dict[Chromosome, int] = {}
        near_budget: dict[Chromosome, int] = {}
        for parent in self.random.choices(population, weights, k=count):
            gene_count = min(len(self.mutable_indices), self.random.randint(1, MAX_MUTATED_GENES))
            mutant = self.mutate_genes(parent.chromosome, self.random.sample(self.mutable_indices, gene_count))
            if mutant not in parents and self.is_new(mutant) and self.space.is_feasible(mutant):
                parents[mutant] = parent.birth
                surrogate.compute_features(mutant)  # cached now, while the lowered network is in the LRU cache
                if self.founders and self.space.is_near_budget(mutant):
                    near_budget[mutant] = parent.birth
        return near_budget or parents  # a short training underestimates the larger networks

    def _select_mutants(self, count: int) -> Iterator[Proposal]:
        """Yield those of `count` mutants that are within the budget, by batch UCB. The budget is checked lazily."""
        if not (self.surrogate and self.elites and (parents := self._generate_mutants(count, self.surrogate))):
            return
        mutants = list(parents)
        gains, covariance = self.surrogate.predict_gains(mutants, self.elites[0].chromosome)
        costs = self.surrogate.stack_features(mutants)
        remaining, rejection_count = np.ones(len(mutants), bool), 0
        while remaining.any() and rejection_count < MAX_BUDGET_REJECTIONS:
            upper_bounds = np.round(gains + UCB_COEFFICIENT * np.sqrt(covariance.diagonal().clip(0)), DECISION_DECIMALS)
            best = int(np.where(remaining, upper_bounds, -np.inf).argmax())
            remaining[best] = False
            if self.space.is_within_budget(mutants[best]):
                yield Proposal(mutants[best], (parents[mutants[best]],))
                # Conditioning on the pending evaluation reduces the variance of similar mutants.
                observed_variance = covariance[best, best] + self.surrogate.noise_variance
                covariance -= np.outer(covariance[best], covariance[best] / observed_variance)
            else:
                rejection_count += 1
                if costs.size:
                    remaining &= (costs < costs[best]).any(axis=1)  # a mutant with no lower cost is over budget too

    def tell(self, observations: Sequence[Observation]) -> None:
        super().tell(
            [
                item if item.drift_group is None else item._replace(bank_version=item.drift_group)
                for item in observations
            ]
        )

    def record_observations(self, observations: list[StoredObservation]) -> None:
        """Keep `MAX_OBSERVATIONS`: a quarter with the greatest `sort_key`, then the most recent."""
        combined = self.observations + observations
        best = set(sorted(combined, key=lambda item: item.sort_key)[-MAX_OBSERVATIONS // 4 :])
        kept_indices = sorted(range(len(combined)), key=lambda index: combined[index] in best)[-MAX_OBSERVATIONS:]
        self.observations = [combined[index] for index in sorted(kept_indices)]
        self._fit_surrogate()

    def _fit_surrogate(self) -> None:
        self.surrogate = GaussianProcessSurrogate(self.space, self.observations) if self.observations else None
        means = self.surrogate.compute_posterior_means() if self.surrogate else {}
        latest = {item.birth: item for item in self.observations}
        successes = (item for item in latest.values() if item.value is not None)
        capacity = max(MIN_ELITE_CAPACITY, self.settings.population)
        self.elites = sorted(successes, key=lambda item: -means[item.birth])[:capacity]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"scores": list(self.observations)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.observations = load_observations(state["scores"])
        self._fit_surrogate()
