"""The elastic space: each block has its own growth, bottleneck ratio, and per layer an operation or none."""

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property
from random import Random

from pipeline.architecture.description import DenseArchitecture, InfeasibleError, OperationCode
from pipeline.settings.space import MAX_DEPTH, MAX_GROWTH, MAX_RATIO
from pipeline.spaces.base import PAPER_OPERATIONS, Chromosome, Gene, Space

GROWTHS = (8, 12, 16, 24, 32)
RATIOS = (1, 2, 4)
# The most accurate layer after a full training. Bank scores underrate it, as other layers converge faster at first.
REGULAR_OPERATION, REGULAR_RATIO = 6, 2


class ElasticSpace(Space):
    fills_budget = True

    @cached_property
    def genes(self) -> tuple[Gene, ...]:
        operations = self.settings.operations or (0, *PAPER_OPERATIONS)
        block = [self.settings.growth or GROWTHS, self.settings.ratios or RATIOS, *[operations] * self.depth]
        return tuple(map(Gene, self._list_gene_names(self.depth), block * self.settings.blocks))

    def _list_gene_names(self, depth: int) -> list[str]:
        names = ["growth", "ratio", *(f"op{position}" for position in range(1, depth + 1))]
        return [f"b{block}.{name}" for block in range(1, self.settings.blocks + 1) for name in names]

    def decode_chromosome(self, chromosome: Chromosome) -> DenseArchitecture:
        length, remainder = divmod(len(chromosome), self.settings.blocks)
        if remainder or not 3 <= length <= MAX_DEPTH + 2:
            raise InfeasibleError(
                f"its {len(chromosome)} genes do not make {self.settings.blocks} equal blocks"
                f" of growth, ratio and 1 to {MAX_DEPTH} operations"
            )
        blocks = []
        for start in range(0, len(chromosome), length):
            growth, ratio = chromosome[start : start + 2]
            if not (1 <= growth <= MAX_GROWTH and 1 <= ratio <= MAX_RATIO):
                raise InfeasibleError(
                    f"a block has growth {growth} (1 to {MAX_GROWTH} allowed) and ratio {ratio} (1 to {MAX_RATIO})"
                )
            blocks.append(self.make_dense_block(chromosome[start + 2 : start + length], growth, ratio))
        return DenseArchitecture(self.image, self.classes, 2 * chromosome[0], tuple(blocks), self.layer_options)

    def sample_chromosome(self, random: Random) -> Chromosome:
        """Draw a skip probability for each block: with uniform choices, nearly all blocks would be full."""
        genes: list[int] = []
        for _ in range(self.settings.blocks):
            skip_probability = random.random() ** 2
            for gene in self.genes[: self.depth + 2]:
                nonzero_choices = [choice for choice in gene.choices if choice] or [0]
                genes.append(
                    0 if 0 in gene.choices and random.random() < skip_probability else random.choice(nonzero_choices)
                )
        return tuple(genes)

    def list_regular_chromosomes(self) -> Iterator[list[Chromosome]]:
        """The growth is constant, or increases linearly through its choices from block to block."""
        growths, ratios, operations = (sorted(gene.choices) for gene in self.genes[:3])
        if REGULAR_OPERATION not in operations:
            return
        ratio, blocks = min(ratios, key=lambda other: abs(other - REGULAR_RATIO)), self.settings.blocks
        depths = range(1 if 0 in operations else self.depth, self.depth + 1)
        rows = [(REGULAR_OPERATION,) * depth + (0,) * (self.depth - depth) for depth in depths]
        growth_schedules = {
            tuple(growths[low + (high - low) * block // max(1, blocks - 1)] for block in range(blocks))
            for low, high in itertools.combinations_with_replacement(range(len(growths)), 2)
        }
        for schedule in sorted(growth_schedules):
            yield [tuple(gene for growth in schedule for gene in (growth, ratio, *row)) for row in rows]

    def get_traits(self, chromosome: Chromosome) -> dict[str, int | float | str]:
        genes = zip(self._list_gene_names(len(chromosome) // self.settings.blocks - 2), chromosome, strict=True)
        return {name: OperationCode(value) if ".op" in name else value for name, value in genes}

    def list_smallest_chromosomes(self) -> Iterable[Chromosome]:
        growths, ratios, operations = (gene.choices for gene in self.genes[:3])
        return [(min(growths), min(ratios), *[choice] * self.depth) * self.settings.blocks for choice in operations]

    def list_largest_architectures(self) -> Iterable[DenseArchitecture]:
        growths, ratios, operations = (gene.choices for gene in self.genes[:3])
        blocks = [(max(growths), max(ratios), *[choice] * self.depth) for choice in sorted(operations)]
        return [self.decode_chromosome(block * self.settings.blocks) for block in blocks]
