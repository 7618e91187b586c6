"""The search space interface: genes, their choices, and the decoding of a chromosome to an architecture."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from random import Random
from typing import NamedTuple

from pipeline.architecture.description import OPERATIONS, InfeasibleError, Layer, LayerOptions, Shape
from pipeline.architecture.lowering import (
    Architecture,
    count_activations,
    count_block_macs,
    count_macs,
    count_params,
    lower_architecture,
)
from pipeline.errors import InputError
from pipeline.settings import SpaceSettings
from pipeline.settings.limits import MAX_ACTIVATION_COUNT, MAX_MACS, MAX_PARAM_COUNT

Chromosome = tuple[int, ...]
MAX_CHROMOSOME_LENGTH = 20_000  # characters; the longest wired chromosome has about 3,000 bits
PAPER_DEPTH = 12
PAPER_OPERATIONS = tuple(range(1, 9))


class Gene(NamedTuple):
    name: str
    choices: tuple[int, ...]


def find_mutable_indices(genes: Sequence[Gene]) -> list[int]:
    """Return the indices of the `genes` that have more than one choice."""
    return [index for index, gene in enumerate(genes) if len(gene.choices) > 1]


def find_size_violation(
    architecture: Architecture, max_params: float = math.inf, max_macs: float = math.inf
) -> str | None:
    """Describe the size limit that `architecture` exceeds, if any. A budget's `max_*` values cap the counts."""
    for name, count, limit in (
        ("parameters", min(count_params(architecture), max_params, max_macs), MAX_PARAM_COUNT),
        ("MACs", min(count_macs(architecture), max_macs), MAX_MACS),
        ("activations for one image", min(count_activations(architecture), max_macs), MAX_ACTIVATION_COUNT),
    ):
        if count > limit:
            return f"{count:,} {name}, and the limit is {limit:,}"
    return None


def check_chromosome_length(text: str) -> None:
    if len(text) > MAX_CHROMOSOME_LENGTH:
        raise InputError(f"The chromosome has {len(text):,} characters, and the limit is {MAX_CHROMOSOME_LENGTH:,}.")


class Space(ABC):
    resolution_index: int | None = None  # of the gene that sets the input resolution, if there is one
    fills_budget = False  # whether samples and mutants should nearly exhaust a budget

    def __init__(
        self, settings: SpaceSettings, image: Shape, classes: int, augment: bool = True, minimizes_ram: bool = False
    ) -> None:
        self.settings, self.image, self.classes, self.minimizes_ram = settings, image, classes, minimizes_ram
        self.depth = settings.depth or len(settings.interfaces or ()) or PAPER_DEPTH
        dropout = max(settings.dropout, 0 if augment else settings.dropout_unaugmented)
        self.layer_options = LayerOptions(settings.activation, settings.batch_norm, dropout, settings.transition)

    @cached_property
    @abstractmethod
    def genes(self) -> tuple[Gene, ...]:
        """The name and choices of the gene at each index of a chromosome."""

    @abstractmethod
    def decode_chromosome(self, chromosome: Chromosome) -> Architecture:
        """Return the final network. Raises `InfeasibleError` for invalid gene values."""

    @abstractmethod
    def get_traits(self, chromosome: Chromosome) -> dict[str, int | float | str]:
        """Return the decoded gene values for display, under names of at most 10 characters."""

    @abstractmethod
    def list_smallest_chromosomes(self) -> Iterable[Chromosome]:
        """Return the candidates for the minimum parameter count and the minimum MACs."""

    @abstractmethod
    def list_largest_architectures(self) -> Iterable[Architecture]:
        """Return an upper bound on the networks for each operation: all layers use it, at the maximum width."""

    @property
    def max_block_count(self) -> int:
        return self.settings.blocks

    def canonicalize_chromosome(self, chromosome: Chromosome) -> Chromosome:
        """Return the one chromosome that stands for all those with the same network."""
        return chromosome

    def get_family(self, chromosome: Chromosome) -> Hashable:
        """Return a key that similar networks share. Finalists come from different families."""
        return chromosome

    def select_founders(self, candidates: Sequence[Chromosome]) -> list[Chromosome]:
        """Keep the candidate with the greatest product of its blocks' MACs and depths: deep blocks of equal cost."""

        def compute_balance(chromosome: Chromosome) -> float:
            network = self.decode_chromosome(chromosome)
            return round(sum(map(math.log, [*count_block_macs(network), *(len(block) for block in network.blocks)])), 9)

        return [max(candidates, key=compute_balance)] if candidates else []

    def make_proxy(self, architecture: Architecture) -> Architecture:
        """Return the network that the search trains in place of the final `architecture`."""
        return architecture

    def decode_proxy(self, chromosome: Chromosome) -> Architecture:
        return self.make_proxy(self.decode_chromosome(chromosome))

    def sample_chromosome(self, random: Random) -> Chromosome:
        """Return a random chromosome, which may be infeasible."""
        return tuple(random.choice(gene.choices) for gene in self.genes)

    def list_regular_chromosomes(self) -> Iterable[Sequence[Chromosome]]:
        """Return regular networks: sequences by increasing cost, from each of which one can be a founder."""
        return ()

    def reduce_chromosome(self, chromosome: Chromosome) -> Chromosome | None:
        """Return a smaller form of a regular network that does not fit the budget, or None if it has none."""
        return None

    def find_infeasibility(self, chromosome: Chromosome) -> str | None:
        """Return the reason why `chromosome` is infeasible, or None."""
        try:
            lower_architecture(self.decode_chromosome(chromosome))
        except InfeasibleError as error:
            return str(error)
        return None

    def format_chromosome(self, chromosome: Chromosome) -> str:
        return ",".join(map(str, chromosome))

    def split_genes(self, text: str) -> Chromosome:
        """Split `text` into gene values, without checking feasibility."""
        check_chromosome_length(text)
        tokens = re.split(r"\s*,\s*|\s+", text.strip().strip("[](),").strip())
        for number, token in enumerate(tokens, 1):
            if not re.fullmatch(r"[0-9]{1,9}", token):
                raise InputError(
                    f"Gene {number} of the chromosome is {token[:20]!r}. Write integers separated by commas."
                )
        return tuple(map(int, tokens))

    def parse_chromosome(self, text: str) -> Chromosome:
        """Parse a user's `text` into a feasible chromosome within the size limits. Raises `InputError`."""
        chromosome = self.split_genes(text)
        if reason := self.find_infeasibility(chromosome):
            raise InputError(f"The chromosome is infeasible in the {self.settings.kind} space: {reason}.")
        if violation := find_size_violation(self.decode_chromosome(chromosome)):
            raise InputError(f"The chromosome's network has {violation}.")
        return chromosome

    def is_connection_allowed(self, source: int, position: int) -> bool:
        rows = self.settings.interfaces
        return rows is None or bool(rows[position - 1][source])

    def make_dense_block(self, operations: Chromosome, growth: int, ratio: int) -> tuple[Layer, ...]:
        """Make layers that read every earlier output that `space.interfaces` allows. Operation 0 is no layer."""
        if self.settings.interfaces and len(operations) != self.depth:
            raise InfeasibleError(f"a block has {len(operations)} layers, but space.interfaces has {self.depth} rows")
        layers, positions = [], [0]
        for position, operation in enumerate(operations, 1):
            if operation not in OPERATIONS and operation:
                raise InfeasibleError(f"layer {position} has operation {operation}; they end at {max(OPERATIONS)}")
            if operation:
                inputs = tuple(source for source in positions if self.is_connection_allowed(source, position))
                layers.append(Layer(position, inputs, ratio * growth, operation, growth))
                positions.append(position)
        return tuple(layers)
