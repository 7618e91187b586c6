"""The 2019 paper's space: bits that choose each layer's kernel, filters, compression, stride and inputs."""

import itertools
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from random import Random
from typing import Any, NamedTuple

from pipeline.architecture import Architecture
from pipeline.architecture.description import DenseArchitecture, InfeasibleError, Layer, compute_transition_width
from pipeline.errors import InputError
from pipeline.spaces.base import Chromosome, Gene, Space, check_chromosome_length

STEM_WIDTH = 24
OPERATION_OF_KERNEL = {1: 4, 3: 5, 5: 11, 7: 12, "average": 9, "maximum": 10}
EXPECTED_STRIDE_COUNT = 0.7  # in a random block; three stacked blocks allow about one stride on a path


class Wiring(NamedTuple):
    """One layer, decoded."""

    kernel: int | str
    filters: int
    compression: float
    stride: int
    inputs: tuple[int, ...]


def _count_bits(choices: Sequence[Any]) -> int:
    return (len(choices) - 1).bit_length()


class WiredSpace(Space):
    @cached_property
    def choices(self) -> dict[str, tuple[Any, ...]]:
        """The choices of each field of a layer, in bit order. A list of n choices takes ceil(log2(n)) bits."""
        return {
            "kernel": self.settings.kernels or (1, 3, 5, 7),
            "filters": self.settings.growth or (12, 24, 36, 48),
            "compression": self.settings.compressions or (0.5, 0.65, 0.75, 1),
            "stride": self.settings.strides or (1, 2),
        }

    @cached_property
    def genes(self) -> tuple[Gene, ...]:
        positions = range(1, self.depth + 1)
        fields = [f"{name}{bit}" for name, choices in self.choices.items() for bit in range(_count_bits(choices))]
        return tuple(Gene(f"{position}.{field}", (0, 1)) for position in positions for field in fields) + tuple(
            Gene(f"{position}.from{source}", (0, 1) if self.is_connection_allowed(source, position) else (0,))
            for position in positions
            for source in range(position)
        )

    def decode_wirings(self, chromosome: Chromosome) -> list[Wiring]:
        if len(chromosome) != len(self.genes):
            raise InfeasibleError(
                f"it has {len(chromosome)} bits, and space.depth {self.depth} takes {len(self.genes)}"
            )
        bits = iter(chromosome)

        def read_field(position: int, name: str) -> Any:
            choices = self.choices[name]
            code = sum(next(bits) << shift for shift in reversed(range(_count_bits(choices))))
            if code >= len(choices):
                raise InfeasibleError(f"layer {position} asks for {name} number {code + 1} of {len(choices)}")
            return choices[code]

        fields = [[read_field(position, name) for name in self.choices] for position in range(1, self.depth + 1)]
        layers = []
        for position, (kernel, filters, compression, stride) in enumerate(fields, 1):
            inputs = tuple(source for source in range(position) if next(bits))
            if not all(self.is_connection_allowed(source, position) for source in inputs):
                raise InfeasibleError(f"layer {position} reads an input that space.interfaces forbids")
            layers.append(Wiring(kernel, filters, compression, stride, inputs))
        return layers

    def encode_wirings(self, layers: Sequence[Wiring]) -> Chromosome:
        fields = [
            choices.index(getattr(layer, name)) >> shift & 1
            for layer in layers
            for name, choices in self.choices.items()
            for shift in reversed(range(_count_bits(choices)))
        ]
        return (*fields, *(int(source in layer.inputs) for end, layer in enumerate(layers, 1) for source in range(end)))

    def decode_chromosome(self, chromosome: Chromosome) -> DenseArchitecture:
        return self._stack_blocks(self.decode_wirings(chromosome))

    def _stack_blocks(self, wirings: Sequence[Wiring]) -> DenseArchitecture:
        blocks, input_width = [], STEM_WIDTH
        for _ in range(self.settings.blocks):
            widths = [input_width, *(wiring.filters for wiring in wirings)]
            block = []
            for position, (kernel, filters, compression, stride, inputs) in enumerate(wirings, 1):
                bottleneck = max(1, round(compression * sum(widths[source] for source in inputs)))
                block.append(Layer(position, inputs, bottleneck, OPERATION_OF_KERNEL[kernel], filters, stride))
            blocks.append(tuple(block))
            input_width = compute_transition_width(sum(widths))
        return DenseArchitecture(self.image, self.classes, STEM_WIDTH, tuple(blocks), self.layer_options)

    def make_proxy(self, architecture: Architecture) -> Architecture:
        assert isinstance(architecture, DenseArchitecture)
        return architecture._replace(blocks=architecture.blocks[:1])

    def _list_allowed_sources(self, position: int) -> list[int]:
        return [source for source in range(position) if self.is_connection_allowed(source, position)]

    def sample_chromosome(self, random: Random) -> Chromosome:
        kernels, filters, compressions, strides = self.choices.values()
        layers = []
        for position in range(1, self.depth + 1):
            stride = max(strides) if random.random() < EXPECTED_STRIDE_COUNT / max(2, self.depth) else min(strides)
            sources = self._list_allowed_sources(position)
            inputs = tuple(source for source in sources if random.random() < 0.5) or (random.choice(sources),)
            layers.append(
                Wiring(random.choice(kernels), random.choice(filters), random.choice(compressions), stride, inputs)
            )
        return self.encode_wirings(layers)

    def get_traits(self, chromosome: Chromosome) -> dict[str, int | float | str]:
        traits: dict[str, int | float | str] = {}
        for position, layer in enumerate(self.decode_wirings(chromosome), 1):
            values = (*layer[:4], len(layer.inputs))
            names = (f"{position}.{name}" for name in ("kernel", "filters", "compr", "stride", "inputs"))
            traits.update(zip(names, values, strict=True))
        return traits

    def list_smallest_chromosomes(self) -> Iterable[Chromosome]:
        """Minimum-width layers with one input: the previous layer, or one early map. The first layers stride."""
        kernels, filters, compressions, strides = self.choices.values()
        for kernel, strided_count, preferred_source in itertools.product(
            kernels, range(6), (0, 1, 2, 3, 4, 5, self.depth)
        ):
            layers = []
            for position in range(1, self.depth + 1):
                _, source = min(
                    (abs(source - preferred_source), source) for source in self._list_allowed_sources(position)
                )
                stride = max(strides) if position <= strided_count else min(strides)
                layers.append(Wiring(kernel, min(filters), min(compressions), stride, (source,)))
            yield self.encode_wirings(layers)

    def list_largest_architectures(self) -> Iterable[DenseArchitecture]:
        kernels, filters, compressions, _ = self.choices.values()
        sources = [tuple(self._list_allowed_sources(position)) for position in range(1, self.depth + 1)]
        for kernel in kernels:
            yield self._stack_blocks([Wiring(kernel, max(filters), max(compressions), 1, inputs) for inputs in sources])

    def format_chromosome(self, chromosome: Chromosome) -> str:
        return "".join(map(str, chromosome))

    def split_genes(self, text: str) -> Chromosome:
        check_chromosome_length(text)
        bits = re.sub(r"[\s,\[\]]", "", text)
        if invalid := re.search("[^01]", bits):
            raise InputError(
                f"Bit {invalid.start() + 1} of the chromosome is {invalid[0]!r}. The wired space takes 0 and 1."
            )
        return tuple(map(int, bits))
