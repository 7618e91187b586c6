"""The 2020 paper's space: one operation per layer, the same in every block."""

from collections.abc import Iterable
from functools import cached_property

from pipeline.architecture.description import DenseArchitecture, InfeasibleError, OperationCode
from pipeline.settings.space import MAX_DEPTH
from pipeline.spaces.base import PAPER_OPERATIONS, Chromosome, Gene, Space

DENSENET_GROWTH = 12
DENSENET_RATIO = 4


class OpsSpace(Space):
    @cached_property
    def genes(self) -> tuple[Gene, ...]:
        operations = self.settings.operations or PAPER_OPERATIONS
        return tuple(Gene(f"op{position}", operations) for position in range(1, self.depth + 1))

    def decode_chromosome(self, chromosome: Chromosome) -> DenseArchitecture:
        if len(chromosome) > MAX_DEPTH:
            raise InfeasibleError(f"it has {len(chromosome)} layers, and the limit is {MAX_DEPTH}")
        if 0 in chromosome:
            raise InfeasibleError(f"layer {chromosome.index(0) + 1} has operation 0; they start at 1")
        (growth,) = self.settings.growth or (DENSENET_GROWTH,)
        (ratio,) = self.settings.ratios or (DENSENET_RATIO,)
        blocks = (self.make_dense_block(chromosome, growth, ratio),) * self.settings.blocks
        return DenseArchitecture(self.image, self.classes, 2 * growth, blocks, self.layer_options)

    def get_traits(self, chromosome: Chromosome) -> dict[str, int | float | str]:
        return {f"op{position}": OperationCode(operation) for position, operation in enumerate(chromosome, 1)}

    def list_smallest_chromosomes(self) -> Iterable[Chromosome]:
        return [(operation,) * self.depth for operation in self.genes[0].choices]

    def list_largest_architectures(self) -> Iterable[DenseArchitecture]:
        return map(self.decode_chromosome, self.list_smallest_chromosomes())  # both repeat one operation
