"""The strategy interface, and the view of a search space that a strategy needs."""

import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from random import Random
from typing import Any, NamedTuple, Protocol

from pipeline.settings import SearchSettings
from pipeline.spaces import Chromosome, Gene, find_mutable_indices

MIN_ELITE_CAPACITY = 100
MAX_DUPLICATE_SAMPLES = 64  # after this many samples that were all proposed before, the space is enumerated
MAX_ENUMERATED = 20_000
MAX_BUDGET_REJECTIONS = 256  # for one proposal, or one batch of mutants


class SearchSpaceView(Protocol):
    """A search space under a budget."""

    @property
    def genes(self) -> tuple[Gene, ...]: ...

    @property
    def founders(self) -> Sequence[Chromosome]:
        """Good initial chromosomes within the budget, if any are known."""

    def canonicalize_chromosome(self, chromosome: Chromosome) -> Chromosome:
        """Return the chromosome that stands for a mutant, which may equal its parent."""

    def sample(self, random: Random) -> Chromosome:
        """Return a random chromosome that is feasible and within the budget."""

    def is_within_budget(self, chromosome: Chromosome) -> bool:
        """Return False only if `chromosome` is over the budget. May be slow."""

    def is_near_budget(self, chromosome: Chromosome) -> bool:
        """Whether the feasible `chromosome` uses nearly all of the budget. Called only if there are `founders`."""

    def is_feasible(self, chromosome: Chromosome) -> bool:
        """Whether `chromosome` describes a network."""

    def compute_features(self, chromosome: Chromosome) -> Sequence[float]:
        """Return zero or more values that increase with the cost of the feasible `chromosome`."""


class Proposal(NamedTuple):
    chromosome: Chromosome
    parents: tuple[int, ...] = ()  # birth indices


class Observation(NamedTuple):
    """One evaluation of a child. Values are comparable only within one `bank_version`."""

    birth: int
    chromosome: Chromosome
    value: float | None  # None or NaN: the child failed or is infeasible
    bank_version: int = 0
    drift_group: int | None = None  # if set, a surrogate groups the values by it instead of by `bank_version`


class StoredObservation(NamedTuple):
    """An observation in a strategy's state. Banks store the fields by position."""

    birth: int
    chromosome: Chromosome
    value: float | None
    bank_version: int

    @property
    def sort_key(self) -> tuple[bool, int, float, int]:
        """Greater is better: a success, then a newer `bank_version`, then a higher `value`, then an earlier birth."""
        return self.value is not None, self.bank_version, self.value or 0.0, -self.birth


def load_observations(rows: Iterable[Sequence[Any]]) -> list[StoredObservation]:
    return [StoredObservation(birth, tuple(chromosome), value, version) for birth, chromosome, value, version in rows]


def _hash_chromosome(chromosome: Chromosome) -> str:
    return hashlib.blake2b(repr(chromosome).encode(), digest_size=6).hexdigest()


class Strategy(ABC):
    """A generation calls `ask`, `select_children_to_rescore` and `tell`. Birth indices count the proposals from 0."""

    def __init__(self, settings: SearchSettings, space: SearchSpaceView, seed: int) -> None:
        self.settings, self.space, self.random = settings, space, Random(seed)
        self.mutable_indices = find_mutable_indices(space.genes)
        self.birth_count = 0
        self.proposed_hashes: dict[str, None] = {}  # an ordered set
        self.elites: list[StoredObservation] = []  # distinct chromosomes, best first

    @abstractmethod
    def propose_child(self) -> Proposal | None:
        """Return the next child, or None if the space is exhausted."""

    def ask(self, count: int) -> list[Proposal]:
        """Return `count` children within the budget, or fewer if the space is exhausted."""
        proposals: list[Proposal] = []
        while len(proposals) < count and (proposal := self.propose_child()):
            proposals.append(proposal)
            self.proposed_hashes[_hash_chromosome(proposal.chromosome)] = None
            self.birth_count += 1
        return proposals

    def select_children_to_rescore(self) -> list[int]:
        """Return the birth indices of the earlier children that compete with the new ones."""
        return self.get_best_indices(self.settings.population)

    def tell(self, observations: Sequence[Observation]) -> None:
        """Record the evaluations of the new children and of the rescored ones."""
        self.record_observations(
            [
                StoredObservation(
                    birth, chromosome, float(value) if value is not None and math.isfinite(value) else None, version
                )
                for birth, chromosome, value, version, _ in sorted(observations, key=lambda item: item.birth)
            ]
        )

    def record_observations(self, observations: list[StoredObservation]) -> None:
        latest = {item.birth: item for item in (*self.elites, *observations)}
        best: dict[Chromosome, StoredObservation] = {}
        for item in sorted(latest.values(), key=lambda item: item.sort_key, reverse=True):
            if item.value is not None:
                best.setdefault(item.chromosome, item)
        self.elites = list(best.values())[: max(MIN_ELITE_CAPACITY, self.settings.population, self.settings.parents)]

    def get_best_indices(self, count: int) -> list[int]:
        """Return up to `count` birth indices, best first, without failed children or duplicate chromosomes."""
        return [elite.birth for elite in self.elites[:count]]

    def state_dict(self) -> dict[str, Any]:
        """Return the state under the keys that banks store."""
        return {
            "random": self.random.getstate()[1],
            "born": self.birth_count,
            "seen": " ".join(self.proposed_hashes),
            "leaders": list(self.elites),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.random.setstate((Random.VERSION, tuple(state["random"]), None))
        self.birth_count = state["born"]
        self.proposed_hashes = dict.fromkeys(state["seen"].split())
        self.elites = load_observations(state["leaders"])

    def is_new(self, chromosome: Chromosome) -> bool:
        return _hash_chromosome(chromosome) not in self.proposed_hashes

    def mutate_genes(self, chromosome: Chromosome, indices: Iterable[int]) -> Chromosome:
        """Return `chromosome` with a different random choice at each of `indices`."""
        genes = list(chromosome)
        for index in indices:
            alternatives = [choice for choice in self.space.genes[index].choices if choice != genes[index]]
            genes[index] = self.random.choice(alternatives)
        return self.space.canonicalize_chromosome(tuple(genes))

    def find_valid_chromosome(self, candidates: Iterable[Chromosome]) -> Chromosome | None:
        """Return the first of `candidates` that is feasible and within the budget."""
        feasible = filter(self.space.is_feasible, candidates)
        return next(filter(self.space.is_within_budget, itertools.islice(feasible, MAX_BUDGET_REJECTIONS)), None)

    def propose_random_child(self) -> Proposal | None:
        """Return a random child that was never proposed, or None if none is found."""
        samples = (self.space.sample(self.random) for _ in range(MAX_DUPLICATE_SAMPLES))
        chromosome = next(filter(self.is_new, samples), None)
        chromosome = chromosome or self.find_valid_chromosome(self._list_new_chromosomes())
        return Proposal(chromosome) if chromosome else None

    def _list_new_chromosomes(self) -> Iterator[Chromosome]:
        chromosomes = itertools.product(*(gene.choices for gene in self.space.genes))
        new = itertools.islice(filter(self.is_new, chromosomes), MAX_ENUMERATED)
        return filter(self.is_new, map(self.space.canonicalize_chromosome, new))
