"""The RAM and flash of a network's TFLite file under TensorFlow Lite Micro, by arithmetic on its inference graph."""

import math
from functools import lru_cache
from typing import NamedTuple

from pipeline.architecture.graph import (
    WEIGHTED_TYPES,
    Graph,
    NodeType,
    get_weight_shape,
    is_ram_minimized,
    lower_inference_graph,
)
from pipeline.architecture.lowering import Architecture
from pipeline.architecture.splitting import split_large_maps

ALIGNMENT = 16
# Their output element depends only on the element of the first input at the same offset, which it may overwrite.
IN_PLACE_TYPES = frozenset(
    NodeType(name) for name in ("cast", "center", "edge_scale", "add", "multiply", "hard_swish", "sigmoid")
)
PER_CHANNEL_TYPES = (NodeType.CONV, NodeType.DEPTHWISE)  # with a weight scale for each output channel


class NodeOverhead(NamedTuple):
    """Upper bounds on the bytes of a node that do not depend on its shape, fitted to measurements."""

    arena: int  # the interpreter's records, with 64-bit pointers and the reference kernels
    planner: int  # the temporary records of the interpreter's memory planner
    file: int  # the flatbuffer's tables


CONSTANT_INPUT_TYPES = map(NodeType, ["center", "zero_pad", "minimum_pad", "edge_scale"])
NODE_OVERHEADS = (
    dict.fromkeys(NodeType, NodeOverhead(132, 72, 132))
    | dict.fromkeys(CONSTANT_INPUT_TYPES, NodeOverhead(216, 136, 256))
    | dict.fromkeys(PER_CHANNEL_TYPES, NodeOverhead(272, 136, 340))
    | {
        NodeType.DENSE: NodeOverhead(344, 136, 340),
        NodeType.SHIFT: NodeOverhead(216, 112, 240),
        NodeType.MEAN: NodeOverhead(160, 400, 208),
    }
)
BASE_OVERHEAD = NodeOverhead(1152, 256, 1150)
FILE_BYTES_PER_CLASS = 32  # the allowance for a class name in the metadata
MEAN_SCRATCH_BYTES = 64  # besides an int32 accumulator for each channel


class ArenaPlan(NamedTuple):
    offsets: list[int]  # of each node's output
    size: int


class _Buffer(NamedTuple):
    size: int
    first_use: int  # node indices
    last_use: int


def _align_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def plan_arena(graph: Graph, element_size: int) -> ArenaPlan:
    """Assign an offset to each tensor by first fit, largest first. Elementwise nodes run in place where they can."""
    last_uses = list(range(len(graph)))
    for index, node in enumerate(graph):
        for source in node.inputs:
            last_uses[source] = index
    buffers: list[_Buffer] = []
    buffer_indices: list[int] = []
    for index, node in enumerate(graph):
        size = _align_size(math.prod(node.output) * (element_size if index else 1))
        is_last_use = node.kind in IN_PLACE_TYPES and last_uses[node.inputs[0]] == index
        if is_last_use and buffers[reused := buffer_indices[node.inputs[0]]].size == size:
            buffers[reused] = _Buffer(size, buffers[reused].first_use, last_uses[index])
            buffer_indices.append(reused)
            continue
        buffer_indices.append(len(buffers))
        buffers.append(_Buffer(size, index, last_uses[index]))
        if node.kind is NodeType.MEAN:  # leaves a gap in which the interpreter puts the kernel's scratch buffers
            buffers.append(_Buffer(_align_size(4 * node.output.channels) + MEAN_SCRATCH_BYTES, index, index))
    offsets, arena_size = [0] * len(buffers), 0
    occupied: list[list[tuple[int, int]]] = [[] for _ in graph]  # the byte ranges in use at each node
    for buffer_index in sorted(range(len(buffers)), key=lambda other: -buffers[other].size):
        size, first_use, last_use = buffers[buffer_index]
        offset, lifetime = 0, occupied[first_use : last_use + 1]
        for start, end in sorted(set().union(*lifetime)):
            if offset + size <= start:
                break
            offset = max(offset, end)
        for ranges in lifetime:
            ranges.append((offset, offset + size))
        offsets[buffer_index], arena_size = offset, max(arena_size, offset + size)
    return ArenaPlan([offsets[index] for index in buffer_indices], arena_size)


def estimate_arena_bytes(graph: Graph, element_size: int) -> int:
    """Return an upper bound on the tensor arena: the activations, and the interpreter's records."""
    channel_count = sum(node.output.channels for node in graph if node.kind in PER_CHANNEL_TYPES)
    records = sum(NODE_OVERHEADS[node.kind].arena for node in graph) + 8 * channel_count  # a multiplier and a shift
    # While the interpreter starts, the activations' part holds one node's zero points, and then the memory planner.
    zero_points = 8 * max(node.output.channels for node in graph if node.kind in PER_CHANNEL_TYPES)
    startup_size = BASE_OVERHEAD.planner + max(zero_points, sum(NODE_OVERHEADS[node.kind].planner for node in graph))
    return BASE_OVERHEAD.arena + records + max(plan_arena(graph, element_size).size, startup_size)


@lru_cache(maxsize=256)
def lower_export_graph(architecture: Architecture, for_tflite: bool = True, is_quantized: bool = True) -> Graph:
    """Return the inference graph as a file holds it, by default the `tflite-int8` file."""
    graph = lower_inference_graph(architecture, for_tflite, is_quantized)
    return split_large_maps(graph) if is_ram_minimized(architecture, for_tflite, is_quantized) else graph


@lru_cache(maxsize=256)
def estimate_ram_bytes(architecture: Architecture) -> int:
    """Return an upper bound on the tensor arena of the `tflite-int8` file."""
    return estimate_arena_bytes(lower_export_graph(architecture), 1)


@lru_cache(maxsize=256)
def estimate_flash_bytes(architecture: Architecture) -> int:
    """Return an upper bound on the size of the `tflite-int8` file."""
    graph = lower_export_graph(architecture)
    size = BASE_OVERHEAD.file + FILE_BYTES_PER_CLASS * architecture.classes
    for node in graph:
        size += NODE_OVERHEADS[node.kind].file + 4 * len(node.inputs) + math.prod(get_weight_shape(graph, node) or [0])
        if node.kind in WEIGHTED_TYPES:  # an int32 bias, and the float scales of the weights and the bias
            size += (12 if node.kind in PER_CHANNEL_TYPES else 4) * node.output.channels
    # Tensors with equally many channels share one vector of int64 zero points.
    return size + 8 * sum({node.output.channels for node in graph if node.kind in PER_CHANNEL_TYPES})
