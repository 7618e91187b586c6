"""The blocks that `templates/network.html` draws, for each kind of architecture."""

from typing import Any, NamedTuple

from pipeline.architecture import (
    DenseArchitecture,
    Layer,
    MobileArchitecture,
    Shape,
    UnitRole,
    count_block_macs,
    count_macs,
    lower_architecture,
)
from pipeline.architecture.backbones import BACKBONES
from pipeline.architecture.mobile import MobileLayer, get_layer_name
from pipeline.architecture.summary import summarize_layers


class DenseBlock(NamedTuple):
    layers: tuple[Layer, ...]
    input_shape: Shape
    mac_fraction: float  # of the whole network


class MobileRow(NamedTuple):
    position: int
    layer: MobileLayer | None  # None if the network drops this layer of its backbone
    original: MobileLayer | None  # the backbone's layer
    output: list[int] | None


class MobileBlock(NamedTuple):
    rows: list[MobileRow]
    mac_fraction: float


class MobileSummary(NamedTuple):
    stem: dict[str, Any]  # its row of `summarize_layers`
    blocks: list[MobileBlock]
    dropped_block_count: int  # at the end of the backbone


def summarize_dense_blocks(architecture: DenseArchitecture) -> list[DenseBlock]:
    units = lower_architecture(architecture)
    # By the index of the preceding block: the last unit of the stem or of a transition makes a block's input.
    inputs = {unit.block_index: unit.output for unit in units if unit.role in (UnitRole.STEM, UnitRole.TRANSITION)}
    return [
        DenseBlock(layers, inputs[index - 1 if index else None], macs / count_macs(architecture))
        for index, (layers, macs) in enumerate(zip(architecture.blocks, count_block_macs(architecture), strict=True))
    ]


def summarize_mobile_network(architecture: MobileArchitecture) -> MobileSummary:
    summary = {row["name"]: row for row in summarize_layers(architecture)}
    original_blocks = BACKBONES[architecture.backbone].blocks if architecture.backbone else ()
    blocks = []
    for index, macs in enumerate(count_block_macs(architecture)):
        kept = {layer.position: layer for layer in architecture.blocks[index]}
        originals = {layer.position: layer for layer in original_blocks[index]} if original_blocks else {}
        outputs = {position: summary[get_layer_name(index, layer)]["output"] for position, layer in kept.items()}
        rows = [
            MobileRow(position, kept.get(position), originals.get(position), outputs.get(position))
            for position in originals or kept
        ]
        blocks.append(MobileBlock(rows, macs / count_macs(architecture)))
    return MobileSummary(summary["stem"], blocks, len(original_blocks[len(blocks) :]))
