"""The layout of a `mobile` chromosome, its canonical form, and its text form."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.architecture.backbones import BACKBONES
from pipeline.architecture.mobile import Merge, MobileArchitecture
from pipeline.errors import InputError

SCRATCH = "scratch"
FAMILY_NAMES = (SCRATCH, *BACKBONES)  # by the value of the backbone gene
MIN_BLOCKS, MAX_BLOCKS, MAX_LAYERS = 2, 7, 6
FULL = 8  # expansion, head and hidden genes count eighths of the maximum width
HEADER_LENGTH, BLOCK_LENGTH = 6, 3 + 2 * MAX_LAYERS


class LayerGenes(NamedTuple):
    operation: int = 0  # 0 is no layer
    expansion: int = FULL


class BlockGenes(NamedTuple):
    width: int
    stride: int
    concatenates: int
    layers: tuple[LayerGenes, ...]


DEFAULT_BLOCK = BlockGenes(64, 1, 0, (LayerGenes(1), *[LayerGenes()] * (MAX_LAYERS - 1)))


class MobileGenes(NamedTuple):
    backbone: int  # an index of FAMILY_NAMES
    resolution: int
    stem: int
    block_count: int
    head: int
    hidden: int
    blocks: tuple[BlockGenes, ...]  # always MAX_BLOCKS, of which the first `block_count` are active

    @property
    def template(self) -> MobileArchitecture | None:
        return BACKBONES.get(FAMILY_NAMES[self.backbone])

    def flatten_genes(self) -> tuple[int, ...]:
        genes = [self.backbone, self.resolution, self.stem, self.block_count, self.head, self.hidden]
        for block in self.blocks:
            genes += [
                block.width,
                block.stride,
                block.concatenates,
                *(gene for layer in block.layers for gene in layer),
            ]
        return tuple(genes)


def _make_block(genes: tuple[int, ...]) -> BlockGenes:
    """Absent layer genes are padded."""
    layers = [LayerGenes(*genes[index : index + 2]) for index in range(3, len(genes), 2)]
    return BlockGenes(genes[0], genes[1], genes[2], (*layers, *[LayerGenes()] * (MAX_LAYERS - len(layers))))


def make_genes(
    name: str, resolution: int, stem: int, blocks: Sequence[tuple[int, ...]], *, head: int, hidden: int = 0
) -> MobileGenes:
    """Each of `blocks` has the genes of its text form. Absent blocks are padded."""
    padded = *map(_make_block, blocks), *[DEFAULT_BLOCK] * (MAX_BLOCKS - len(blocks))
    return MobileGenes(FAMILY_NAMES.index(name), resolution, stem, len(blocks), head, hidden, padded)


def unflatten_genes(chromosome: tuple[int, ...]) -> MobileGenes:
    starts = range(HEADER_LENGTH, len(chromosome), BLOCK_LENGTH)
    blocks = tuple(_make_block(chromosome[start : start + BLOCK_LENGTH]) for start in starts)
    return MobileGenes._make((*chromosome[:HEADER_LENGTH], blocks))


def make_whole_backbone(name: str, resolution: int) -> MobileGenes:
    block = DEFAULT_BLOCK._replace(layers=(LayerGenes(1),) * MAX_LAYERS)
    genes = MobileGenes(FAMILY_NAMES.index(name), resolution, 0, MAX_BLOCKS, FULL, FULL, (block,) * MAX_BLOCKS)
    return canonicalize_genes(genes)


def canonicalize_genes(genes: MobileGenes) -> MobileGenes:
    """Give every gene without effect one fixed value, so that a network has one chromosome.

    An inactive block takes the values that make it whole if `block_count` grows.
    """
    template, blocks = genes.template, list(genes.blocks)
    if template is None:
        for index, block in enumerate(blocks):
            first, *others = block.layers
            layers = (
                first._replace(operation=first.operation or 1),
                *(x if x.operation else LayerGenes() for x in others),
            )
            block = block._replace(layers=layers, concatenates=block.concatenates * any(x.operation for x in others))
            blocks[index] = block if index < genes.block_count else DEFAULT_BLOCK
        return genes._replace(hidden=0, blocks=tuple(blocks))
    block_count = min(genes.block_count, len(template.blocks))
    for index, template_layers in enumerate(template.blocks):
        layer_genes = [LayerGenes()] * MAX_LAYERS
        for position, (layer, (operation, expansion)) in enumerate(
            zip(template_layers, blocks[index].layers, strict=False)
        ):
            if index >= block_count:
                layer_genes[position] = LayerGenes(1)
            elif operation or layer.merge is Merge.NONE:  # only residual layers can be dropped
                layer_genes[position] = LayerGenes(1, expansion if layer.expansion_width else FULL)
        first_convs = template_layers[0].convolutions
        blocks[index] = BlockGenes(
            first_convs[-1].width, max(conv.stride for conv in first_convs), 0, tuple(layer_genes)
        )
    blocks[len(template.blocks) :] = [DEFAULT_BLOCK] * (MAX_BLOCKS - len(template.blocks))
    has_hidden = template.hidden and genes.head and block_count == len(template.blocks)
    hidden = genes.hidden if has_hidden else 0
    return genes._replace(stem=template.stem.width, block_count=block_count, hidden=hidden, blocks=tuple(blocks))


def format_genes(genes: MobileGenes) -> str:
    """`NAME,RESOLUTION,STEM,HEAD,HIDDEN`, then `/WIDTH,STRIDE,CONCATENATES,OPERATION,EXPANSION,...` for each block."""
    name = FAMILY_NAMES[genes.backbone]
    if genes.template and genes == make_whole_backbone(name, genes.resolution):
        return f"{name},{genes.resolution}"
    parts = [f"{name},{genes.resolution},{genes.stem},{genes.head},{genes.hidden}"]
    for block in genes.blocks[: genes.block_count]:
        depth = max((position for position, layer in enumerate(block.layers, 1) if layer.operation), default=1)
        parts.append(",".join(map(str, [*block[:3], *(gene for layer in block.layers[:depth] for gene in layer)])))
    return "/".join(parts)


def parse_genes(text: str) -> MobileGenes:
    """The inverse of `format_genes`. Raises `InputError`."""
    name, _, numbers = re.sub(r"\s", "", text).partition(",")
    if name not in FAMILY_NAMES:
        raise InputError(f"A mobile chromosome starts with one of {', '.join(FAMILY_NAMES)}, not {name[:40]!r}.")
    if name != SCRATCH and re.fullmatch(r"[0-9]{1,4}", numbers):
        return make_whole_backbone(name, int(numbers))
    gene = "[0-9]{1,4}"
    block = rf"/{gene},{gene},{gene}(,{gene},{gene}){{1,{MAX_LAYERS}}}"
    if not re.fullmatch(rf"{gene}(,{gene}){{3}}({block}){{{MIN_BLOCKS},{MAX_BLOCKS}}}", numbers):
        raise InputError(
            f"After {name}, write RESOLUTION,STEM,HEAD,HIDDEN and then {MIN_BLOCKS} to {MAX_BLOCKS} blocks, each as"
            f" /WIDTH,STRIDE,CONCATENATES and 1 to {MAX_LAYERS} pairs of OPERATION,EXPANSION."
        )
    (resolution, stem, head, hidden), *blocks = (tuple(map(int, part.split(","))) for part in numbers.split("/"))
    genes = make_genes(name, resolution, stem, blocks, head=head, hidden=hidden)
    if format_genes(canonical := canonicalize_genes(genes)) != format_genes(genes):
        raise InputError(
            f"Some genes of this chromosome have no effect in {name}. Did you mean {format_genes(canonical)}?"
        )
    return canonical
