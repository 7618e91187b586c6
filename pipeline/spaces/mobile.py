"""The `mobile` space: inverted bottleneck networks, either from scratch or as sub-networks of a pretrained backbone."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from random import Random

from pipeline.architecture import InfeasibleError, Shape
from pipeline.architecture.backbones import BACKBONES
from pipeline.architecture.mobile import (
    EXPAND,
    PROJECT,
    Convolution,
    Merge,
    MobileArchitecture,
    MobileLayer,
    get_layer_name,
)
from pipeline.spaces.base import Chromosome, Gene, Space, check_chromosome_length
from pipeline.spaces.mobile_genes import (
    DEFAULT_BLOCK,
    FAMILY_NAMES,
    FULL,
    MAX_BLOCKS,
    MAX_LAYERS,
    MIN_BLOCKS,
    SCRATCH,
    BlockGenes,
    LayerGenes,
    MobileGenes,
    canonicalize_genes,
    format_genes,
    make_genes,
    make_whole_backbone,
    parse_genes,
    unflatten_genes,
)

RESOLUTIONS = (32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224)
RAM_RESOLUTIONS = tuple(range(32, 225, 4))  # finer, as one step of RESOLUTIONS changes the RAM by up to a half
MAX_RESOLUTION, MAX_UPSCALING = 1024, 5
STEM_WIDTHS = (8, 16, 24, 32)
WIDTHS = (8, 16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192)
EXPANSIONS = (2, 3, 4, 6, FULL)
MAX_EXPANSION_RATIO = 6  # from scratch
# From scratch: the kernel size, whether it is depthwise, and whether a squeeze-excite follows
OPERATIONS = {1: (3, True, False), 2: (5, True, False), 3: (3, True, True), 4: (5, True, True), 5: (3, False, False)}
MAX_UNSTRIDED_STEM_SIDE = 48
SCRATCH_FOUNDER_RESOLUTION = 64
# The first block's width and a depth, in order of cost
TWO_BLOCK_SIZES = (8, 1), (16, 1), (16, 2), (16, 3), (24, 2), (24, 3), (32, 3), (40, 3), (48, 3), (64, 3)
THREE_BLOCK_SIZES = (8, 1), (8, 2), (16, 1), (16, 2), (16, 3), (24, 2), (24, 3), (32, 3), (48, 3), (48, 5)


def _scale_width(width: int, eighths: int) -> int:
    """Return `eighths` / 8 of `width`, rounded up to a multiple of 8."""
    return 8 * math.ceil(width * eighths / FULL / 8)


def _slice_convolutions(convolutions: Sequence[Convolution], eighths: int) -> tuple[Convolution, ...]:
    """Narrow the convolutions between the expansion and the projection."""
    fixed = ("start", PROJECT)
    return tuple(
        c if c.name.endswith(fixed) else c._replace(width=_scale_width(c.width, eighths)) for c in convolutions
    )


def _cut_backbone(template: MobileArchitecture, genes: MobileGenes) -> MobileArchitecture:
    blocks = tuple(
        tuple(
            layer._replace(convolutions=_slice_convolutions(layer.convolutions, expansion))
            for layer, (operation, expansion) in zip(layers, block.layers, strict=False)
            if operation
        )
        for layers, block in zip(template.blocks[: genes.block_count], genes.blocks, strict=False)
    )
    head = template.head
    if genes.block_count < len(template.blocks):  # the next layer's expansion is a pretrained head for this cut
        layer = template.blocks[genes.block_count][0]
        name = get_layer_name(genes.block_count, layer)
        head = tuple(c._replace(name=f"{name}_{c.name}") for c in layer.convolutions if c.name in ("start", EXPAND))
    return template._replace(
        blocks=blocks,
        head=_slice_convolutions(head, genes.head) if genes.head else (),
        hidden=_slice_convolutions(template.hidden, genes.hidden) if genes.hidden else (),
    )


def _make_scratch_block(block: BlockGenes, input_width: int, activation: str) -> Iterator[MobileLayer]:
    for position, (operation, expansion) in enumerate(block.layers, 1):
        if not operation:
            continue
        kernel, is_depthwise, has_squeeze = OPERATIONS[operation]
        stride, merge, output_width = block.stride, Merge.NONE, block.width
        if position > 1:
            input_width, stride, merge = block.width, 1, Merge.CONCATENATE if block.concatenates else Merge.ADD
            output_width //= 2 if block.concatenates else 1
        width = _scale_width(MAX_EXPANSION_RATIO * input_width, expansion)
        name = f"depthwise{kernel}" if is_depthwise else f"{EXPAND}{kernel}"
        spatial = Convolution(
            name, width, kernel, stride, is_depthwise, activation, squeeze_width=has_squeeze * width // 4
        )
        expand = [Convolution(EXPAND, width, activation=activation)] * is_depthwise
        yield MobileLayer(position, (*expand, spatial, Convolution(PROJECT, output_width)), merge)


def _make_regular_block(width: int, stride: int, operation: int, depth: int) -> tuple[int, ...]:
    return width, stride, 0, *LayerGenes(operation, expansion=3) * depth


def _make_two_block_genes(resolution: int, width: int, depth: int) -> MobileGenes:
    """Each block halves the side. The second is twice as wide and as deep, and has 5x5 layers with squeeze-excite."""
    blocks = _make_regular_block(width, 2, 1, depth), _make_regular_block(2 * width, 2, 4, 2 * depth)
    return make_genes(SCRATCH, resolution, min(width, STEM_WIDTHS[-2]), blocks, head=4)


def _make_three_block_genes(resolution: int, width: int, depth: int) -> MobileGenes:
    """Three blocks of 3x3 depthwise layers, of which the second and third halve the side and double the width."""
    first = _make_regular_block(width, 1, 1, math.ceil(depth / 2))
    others = (_make_regular_block(factor * width, 2, 1, depth) for factor in (2, 4))
    return make_genes(SCRATCH, resolution, min(width, STEM_WIDTHS[-1]), (first, *others), head=4)


class MobileSpace(Space):
    resolution_index, fills_budget = 1, True

    @cached_property
    def native_resolution(self) -> int:
        return round(math.sqrt(self.image.height * self.image.width))

    @cached_property
    def resolutions(self) -> tuple[int, ...]:
        native = min(self.native_resolution, RESOLUTIONS[-1])
        sides = RAM_RESOLUTIONS if self.minimizes_ram else RESOLUTIONS
        defaults = {native, *(side for side in sides if side <= MAX_UPSCALING * native)}
        return tuple(sorted(self.settings.resolutions or defaults))

    @cached_property
    def genes(self) -> tuple[Gene, ...]:
        genes = [
            Gene("backbone", (0, *map(FAMILY_NAMES.index, self.settings.backbones or ()))),
            Gene("resolution", self.resolutions),
            Gene("stem", STEM_WIDTHS),
            Gene("blocks", tuple(range(MIN_BLOCKS, MAX_BLOCKS + 1))),
            Gene("head", (0, *EXPANSIONS)),
            Gene("hidden", (0, 2, 4, FULL)),
        ]
        backbone_widths = {block[0].convolutions[-1].width for each in BACKBONES.values() for block in each.blocks}
        for block in range(1, MAX_BLOCKS + 1):
            genes.append(Gene(f"b{block}.width", tuple(sorted({*WIDTHS, *backbone_widths}))))
            genes += [Gene(f"b{block}.stride", (1, 2)), Gene(f"b{block}.concat", (0, 1))]
            for layer in range(1, MAX_LAYERS + 1):
                genes += [Gene(f"b{block}.op{layer}", (0, *OPERATIONS)), Gene(f"b{block}.exp{layer}", EXPANSIONS)]
        return tuple(genes)

    @property
    def max_block_count(self) -> int:
        return MAX_BLOCKS

    def canonicalize_chromosome(self, chromosome: Chromosome) -> Chromosome:
        genes = canonicalize_genes(unflatten_genes(chromosome))
        if not genes.backbone and genes.resolution > self.native_resolution:  # upscaling helps only pretrained filters
            smaller = [side for side in self.resolutions if side <= self.native_resolution]
            genes = genes._replace(resolution=max(smaller or self.resolutions[:1]))
        return genes.flatten_genes()

    def decode_chromosome(self, chromosome: Chromosome) -> MobileArchitecture:
        genes = canonicalize_genes(unflatten_genes(chromosome))
        if not 2 <= genes.resolution <= MAX_RESOLUTION:
            raise InfeasibleError(f"its resolution is {genes.resolution}, and must be from 2 to {MAX_RESOLUTION}")
        for (name, choices), value in zip(self.genes[2:], genes.flatten_genes()[2:], strict=True):
            if value not in choices:
                raise InfeasibleError(f"{name} is {value}, and must be one of {', '.join(map(str, choices))}")
        height, width = (max(1, round(side * genes.resolution / self.native_resolution)) for side in self.image[:2])
        image = Shape(height, width, self.image.channels)
        if template := genes.template:
            network = _cut_backbone(template, genes)._replace(minimizes_ram=self.minimizes_ram)
            return network._replace(image=image, classes=self.classes, layer_options=self.layer_options)
        activation, active_blocks = self.settings.activation, genes.blocks[: genes.block_count]
        stem = Convolution(
            "stem", genes.stem, 3, 1 + (genes.resolution > MAX_UNSTRIDED_STEM_SIDE), activation=activation
        )
        widths = genes.stem, *(block.width for block in active_blocks)
        blocks = tuple(
            tuple(_make_scratch_block(*pair, activation)) for pair in zip(active_blocks, widths, strict=False)
        )
        head = (Convolution("head", genes.head * widths[-1], activation=activation),) if genes.head else ()
        return MobileArchitecture(
            image, self.classes, None, stem, blocks, head, (), self.layer_options, self.minimizes_ram
        )

    def sample_chromosome(self, random: Random) -> Chromosome:
        """Layers are mostly absent from scratch, and mostly whole in a backbone."""
        genes = unflatten_genes(super().sample_chromosome(random))
        keep_probability, blocks = 0.8 if genes.backbone else 0.25, []
        for block, width in zip(genes.blocks, sorted(block.width for block in genes.blocks), strict=True):
            layers = (
                layer._replace(expansion=FULL) if genes.backbone and random.random() < 0.7 else layer
                for layer in block.layers
            )
            kept = tuple(
                layer if random.random() < keep_probability else layer._replace(operation=0) for layer in layers
            )
            blocks.append(block._replace(width=width, layers=kept))
        return self.canonicalize_chromosome(genes._replace(blocks=tuple(blocks)).flatten_genes())

    def list_whole_backbones(self) -> list[list[Chromosome]]:
        """Return each available backbone at each resolution."""
        names = self.settings.backbones or ()
        return [[make_whole_backbone(name, side).flatten_genes() for side in self.resolutions] for name in names]

    def list_regular_chromosomes(self) -> Iterator[list[Chromosome]]:
        """Yield each backbone whole and cut after each block, by resolution, then scratch networks by size."""
        for whole in self.list_whole_backbones():
            yield whole
            genes = unflatten_genes(whole[0])
            for block_count, keeps_one_layer in itertools.product(range(genes.block_count, 2, -1), (False, True)):
                blocks = list(genes.blocks)
                if keeps_one_layer:
                    blocks[block_count - 1] = blocks[block_count - 1]._replace(layers=DEFAULT_BLOCK.layers)
                cut = genes._replace(
                    block_count=block_count, hidden=0, head=4 if keeps_one_layer else FULL, blocks=tuple(blocks)
                )
                yield [canonicalize_genes(cut._replace(resolution=side)).flatten_genes() for side in self.resolutions]
        resolution = min(
            self.resolutions, key=lambda side: abs(side - min(self.native_resolution, SCRATCH_FOUNDER_RESOLUTION))
        )
        if not self.settings.backbones:  # beside backbones, one founder from scratch is enough
            yield [_make_two_block_genes(resolution, *size).flatten_genes() for size in TWO_BLOCK_SIZES]
        yield [_make_three_block_genes(resolution, *size).flatten_genes() for size in THREE_BLOCK_SIZES]

    def reduce_chromosome(self, chromosome: Chromosome) -> Chromosome | None:
        """Drop a backbone's residual layer: the last of those with the most expansion channels."""
        genes = unflatten_genes(chromosome)
        candidates = [
            (layer.expansion_width or 0, block_index, layer.position)
            for block_index, layers in enumerate(self.decode_chromosome(chromosome).blocks)
            for layer in layers
            if layer.merge is Merge.ADD
        ]
        if not (genes.backbone and candidates):
            return None
        (_, block_index, position), blocks = max(candidates), list(genes.blocks)
        layers = list(blocks[block_index].layers)
        layers[position - 1] = LayerGenes()
        blocks[block_index] = blocks[block_index]._replace(layers=tuple(layers))
        return genes._replace(blocks=tuple(blocks)).flatten_genes()

    def select_founders(self, candidates: Sequence[Chromosome]) -> list[Chromosome]:
        return list(dict.fromkeys(candidates))

    def get_family(self, chromosome: Chromosome) -> Hashable:
        genes = unflatten_genes(chromosome)
        return (genes.backbone, genes.block_count) if genes.backbone else SCRATCH

    def get_traits(self, chromosome: Chromosome) -> dict[str, int | float | str]:
        genes, network = unflatten_genes(chromosome), self.decode_chromosome(chromosome)
        traits: dict[str, int | float | str] = {
            "backbone": FAMILY_NAMES[genes.backbone],
            "resolution": genes.resolution,
        }
        traits |= {"stem": genes.stem, "blocks": genes.block_count}
        traits |= {
            name: convs[-1].width if convs else 0
            for name, convs in (("head", network.head), ("hidden", network.hidden))
        }
        for number, layers in itertools.zip_longest(range(1, MAX_BLOCKS + 1), network.blocks, fillvalue=()):
            traits[f"b{number}.layers"] = len(layers)
            traits[f"b{number}.expand"] = sum(layer.expansion_width or 0 for layer in layers)
        return traits

    def list_smallest_chromosomes(self) -> Iterable[Chromosome]:
        block = BlockGenes(WIDTHS[0], 2, 0, (LayerGenes(1, EXPANSIONS[0]), *DEFAULT_BLOCK.layers[1:]))
        genes = MobileGenes(0, self.resolutions[0], STEM_WIDTHS[0], MIN_BLOCKS, 0, 0, (block,) * MAX_BLOCKS)
        return [canonicalize_genes(genes).flatten_genes()]

    def list_largest_architectures(self) -> Iterable[MobileArchitecture]:
        """No setting widens this space, so only the backbones' resolution needs a check."""
        return [self.decode_chromosome(whole[-1]) for whole in self.list_whole_backbones()]

    def format_chromosome(self, chromosome: Chromosome) -> str:
        return format_genes(canonicalize_genes(unflatten_genes(chromosome)))

    def split_genes(self, text: str) -> Chromosome:
        check_chromosome_length(text)
        return parse_genes(text).flatten_genes()
