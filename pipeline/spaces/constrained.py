"""A search space under a budget: costs, the budget check, and sampling with repair."""

import bisect
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from random import Random

from pipeline.architecture.description import OperatorType
from pipeline.architecture.lowering import Architecture, count_block_macs, count_macs, count_params, lower_architecture
from pipeline.architecture.memory import estimate_flash_bytes, estimate_ram_bytes
from pipeline.errors import InputError
from pipeline.settings import Budget, Objective
from pipeline.spaces.base import Chromosome, Space, find_mutable_indices

LatencyFunction = Callable[[Architecture], float]
COST_COUNTERS: dict[str, Callable[[Architecture], int]] = {
    "params": count_params,
    "macs": count_macs,
    "flash": estimate_flash_bytes,
    "ram": estimate_ram_bytes,
}
RESOLUTION_COSTS = ("macs", "ram")  # the counted costs that grow with the resolution
SIZE_COSTS = ("params", "flash")  # those that hardly do
FRONT_FRACTIONS = (0.1, 0.2, 0.35, 0.6)  # of the budget, for the founders that extend the Pareto front
MIN_POOLED_PIXELS = 16
MIN_SAMPLE_UTILIZATION = 0.8  # of the budget, for a random child, where possible
MIN_MUTANT_UTILIZATION = 0.9  # for a preferred mutant in a search with a founder
MAX_DESCENT_UNITS = 50_000  # the number of units that can be lowered in about half a second
MACS_PER_LAUNCH = 500_000  # a unit's approximate overhead at batch size 1; used only to choose what to measure


def compute_cost(architecture: Architecture, name: str, latency_function: LatencyFunction) -> float:
    return COST_COUNTERS.get(name, latency_function)(architecture)


def _estimate_latency_cost(architecture: Architecture) -> float:
    return count_macs(architecture) + MACS_PER_LAUNCH * len(lower_architecture(architecture))


def _count_pooled_pixels(architecture: Architecture) -> int:
    """Count the pixels of the feature map that the last global pooling reads."""
    pool = next(
        unit for unit in reversed(lower_architecture(architecture)) if unit.kind is OperatorType.BLOCK_AVERAGE_POOL
    )
    return pool.source.height * pool.source.width


class ConstrainedSpace:
    def __init__(
        self,
        space: Space,
        budget: Budget,
        objective: Objective,
        latency_function: LatencyFunction,
        latencies: dict[str, float] | None = None,
    ) -> None:
        """`latencies` caches the measurements by formatted chromosome, and is updated in place."""
        self.space, self.genes, self.latency_function = space, space.genes, latency_function
        self.limits = budget.limits
        self.latencies = {} if latencies is None else latencies
        self.measures_latency = "latency_ms" in self.limits | objective.weights
        self.min_utilization = (
            MIN_SAMPLE_UTILIZATION if self.limits and not objective.weights and space.fills_budget else 0
        )
        self.mutable_indices = find_mutable_indices(self.genes)
        self._fitted_resolutions: dict[Chromosome, Chromosome] = {}
        self.smallest = self._find_smallest_chromosome()

    def compute_cost(self, chromosome: Chromosome, name: str) -> float:
        """Return the final network's cost `name`, which is a key of the budget."""
        if name in COST_COUNTERS:
            return COST_COUNTERS[name](self.space.decode_chromosome(chromosome))
        text = self.space.format_chromosome(chromosome)
        if text not in self.latencies:
            self.latencies[text] = self.latency_function(self.space.decode_chromosome(chromosome))
        return self.latencies[text]

    def is_feasible(self, chromosome: Chromosome) -> bool:
        return self.space.find_infeasibility(chromosome) is None

    def is_within_budget(self, chromosome: Chromosome) -> bool:
        """Return False only if `chromosome` is over the budget. An infeasible one has no cost."""
        return not (self.limits and self.is_feasible(chromosome) and self._exceeds_limits(chromosome, self.limits))

    def _exceeds_limits(self, chromosome: Chromosome, limits: dict[str, float]) -> bool:
        return any(self.compute_cost(chromosome, name) > limit for name, limit in limits.items())

    def is_near_budget(self, chromosome: Chromosome) -> bool:
        return MIN_MUTANT_UTILIZATION <= self._make_utilization_function(chromosome)(chromosome) <= 1

    def select_largest_fitting(
        self, sequences: Iterable[Sequence[Chromosome]], lower_limits: dict[str, float] | None = None
    ) -> list[Chromosome]:
        """From each sequence of increasing cost, return the last chromosome within the budget, if there is one."""
        limits = self.limits | (lower_limits or {})

        def is_excluded(chromosome: Chromosome) -> bool:
            return not self.is_feasible(chromosome) or self._exceeds_limits(chromosome, limits)

        counts = ((sequence, bisect.bisect(sequence, False, key=is_excluded)) for sequence in sequences)
        return [sequence[count - 1] for sequence, count in counts if count]

    @cached_property
    def founders(self) -> list[Chromosome]:
        """Regular networks to start from. Without a resolution gene, they need a counted budget to fill."""
        if self.space.resolution_index is None and (not self.min_utilization or self.measures_latency):
            return []
        sequences = map(self._reduce_sequence, self.space.list_regular_chromosomes())
        founders = self.space.select_founders(self.select_largest_fitting(sequences))
        if self.space.resolution_index is None or not self.limits:
            return founders
        cheaper = filter(None, map(self._find_cheaper_founder, FRONT_FRACTIONS))
        return list(dict.fromkeys([*founders, *cheaper]))

    def _reduce_sequence(self, sequence: Sequence[Chromosome]) -> Sequence[Chromosome]:
        """Reduce the regular networks of `sequence` until the first is within the limits on size, if possible."""
        limits = {name: limit for name, limit in self.limits.items() if name in SIZE_COSTS}
        while sequence and self.is_feasible(sequence[0]) and self._exceeds_limits(sequence[0], limits):
            sequence = list(filter(None, map(self.space.reduce_chromosome, sequence)))
        return sequence

    def _find_cheaper_founder(self, fraction: float) -> Chromosome | None:
        """Return the first regular network whose primary cost is from half of `fraction` of its limit to all of it.

        One with a last map of at least `MIN_POOLED_PIXELS` is preferred: a deep network at a low resolution is weak.
        """
        (name, limit), fallback = next(iter(self.limits.items())), None
        for sequence in self.space.list_regular_chromosomes():
            for chromosome in self.select_largest_fitting([sequence], {name: fraction * limit}):
                if self.compute_cost(chromosome, name) >= fraction * limit / 2:
                    if _count_pooled_pixels(self.space.decode_chromosome(chromosome)) >= MIN_POOLED_PIXELS:
                        return chromosome
                    fallback = fallback or chromosome
        return fallback

    @property
    def founder(self) -> Chromosome | None:
        return next(iter(self.founders), None)

    def canonicalize_chromosome(self, chromosome: Chromosome) -> Chromosome:
        """Under a MAC or RAM budget that is to be filled, the resolution also becomes the largest that fits."""
        chromosome, index = self.space.canonicalize_chromosome(chromosome), self.space.resolution_index
        limits = {name: limit for name, limit in self.limits.items() if name in RESOLUTION_COSTS}
        if index is None or not self.min_utilization or not limits:
            return chromosome
        if (key := _replace_gene(chromosome, index, 0)) not in self._fitted_resolutions:
            variants = [_replace_gene(chromosome, index, side) for side in self.genes[index].choices]
            count = bisect.bisect(variants, False, key=lambda other: self._exceeds_limits(other, limits))
            self._fitted_resolutions[key] = self.space.canonicalize_chromosome(variants[max(0, count - 1)])
        return self._fitted_resolutions[key]

    def compute_features(self, chromosome: Chromosome) -> list[float]:
        """Return the logs of the parameter count, the MACs and each block's MACs, then each block's depth."""
        architecture = self.space.decode_chromosome(chromosome)
        total = count_macs(architecture)
        padding = [0] * (self.space.max_block_count - len(architecture.blocks))
        blocks = [macs + total / 20 for macs in count_block_macs(architecture) + padding]
        return [
            *map(math.log, [count_params(architecture), total, *blocks]),
            *(len(block) for block in architecture.blocks),
            *padding,
        ]

    def sample(self, random: Random) -> Chromosome:
        """Return a random feasible chromosome within the budget."""
        samples = (self.space.sample_chromosome(random) for _ in range(1000))
        chromosome = next(filter(self.is_feasible, samples), self.smallest)
        for _ in range(5):  # repeats only if the measured latency exceeds its estimate
            chromosome = self.canonicalize_chromosome(
                self.repair_chromosome(self.canonicalize_chromosome(chromosome), random)
            )
            if self.is_within_budget(chromosome):
                return chromosome
        return self.smallest

    def _make_utilization_function(self, reference: Chromosome) -> Callable[[Chromosome], float]:
        """Return a function from a chromosome to its fraction of the budget. Latency is scaled from `reference`."""
        latency_scale = 0.0
        if "latency_ms" in self.limits:
            latency_scale = self.compute_cost(reference, "latency_ms") / _estimate_latency_cost(
                self.space.decode_chromosome(reference)
            )

        def compute_utilization(chromosome: Chromosome) -> float:
            if not self.is_feasible(chromosome):
                return math.inf
            architecture = self.space.decode_chromosome(chromosome)
            costs = (
                compute_cost(architecture, name, lambda network: latency_scale * _estimate_latency_cost(network))
                / limit
                for name, limit in self.limits.items()
            )
            return max(costs, default=0)

        return compute_utilization

    def repair_chromosome(self, chromosome: Chromosome, random: Random) -> Chromosome:
        """Repair `chromosome` by stochastic hill climbing, until its utilization is from `min_utilization` to 1."""
        compute_utilization = self._make_utilization_function(chromosome)

        def compute_violation(utilization: float) -> tuple[bool, float]:
            return utilization > 1, max(utilization - 1, self.min_utilization - utilization, 0)

        violation = compute_violation(compute_utilization(chromosome))
        changes = [(index, choice) for index in self.mutable_indices for choice in self.genes[index].choices]
        for index, choice in random.sample(changes, len(changes)):
            if not violation[1]:
                break
            changed = _replace_gene(chromosome, index, choice)
            if changed != chromosome and (new_violation := compute_violation(compute_utilization(changed))) < violation:
                chromosome, violation = changed, new_violation
        for index in random.sample(self.mutable_indices, len(self.mutable_indices)):
            if compute_utilization(chromosome) <= 1:
                break
            chromosome = _replace_gene(chromosome, index, self.smallest[index])
        return chromosome

    def _minimize_cost(self, chromosome: Chromosome, name: str) -> Chromosome:
        """Minimize the cost `name` by one pass of coordinate descent from `chromosome`.

        A slow descent is skipped if `chromosome` costs over twice the limit, as it starts at or near the minimum.
        """
        unit_count = len(lower_architecture(self.space.decode_chromosome(chromosome)))
        is_slow = unit_count * sum(len(gene.choices) for gene in self.genes) > MAX_DESCENT_UNITS
        if is_slow and self.compute_cost(chromosome, name) > 2 * self.limits[name]:
            return chromosome
        for index in self.mutable_indices if name in COST_COUNTERS else ():
            changed = (_replace_gene(chromosome, index, choice) for choice in self.genes[index].choices)
            chromosome = min(filter(self.is_feasible, changed), key=lambda other: self.compute_cost(other, name))
        return chromosome

    def _find_smallest_chromosome(self) -> Chromosome:
        candidates = list(dict.fromkeys(self.space.list_smallest_chromosomes()))
        feasible = sorted(
            filter(self.is_feasible, candidates),
            key=lambda other: _estimate_latency_cost(self.space.decode_chromosome(other)),
        )
        if not feasible:
            (height, width, _), reason = self.space.image, self.space.find_infeasibility(candidates[0])
            raise InputError(f"No network of this space is feasible for images of {height}x{width}: {reason}.")
        if found := next(filter(self.is_within_budget, feasible), None):
            return found
        min_costs = {}
        for name in self.limits:
            chromosome = self._minimize_cost(min(feasible, key=lambda other: self.compute_cost(other, name)), name)
            if self.is_within_budget(chromosome):
                return chromosome
            min_costs[name] = round(self.compute_cost(chromosome, name), 3)
        details = "; ".join(
            f"budget.{name} is {limit:,}, and the smallest possible is {min_costs[name]:,}"
            for name, limit in self.limits.items()
        )
        raise InputError(f"No network of the {self.space.settings.kind} space fits the budget: {details}.")


def _replace_gene(chromosome: Chromosome, index: int, choice: int) -> Chromosome:
    return (*chromosome[:index], choice, *chromosome[index + 1 :])
