"""Computation of the largest feature maps in groups of channels, which lowers the peak RAM and repeats no arithmetic.

A chain is a convolution, its activation, and a strided depthwise convolution or a mean. After the convolution its
channels are independent, so it can run once for each group, and only the small outputs are concatenated.
"""

import itertools
import math
from typing import NamedTuple

from pipeline.architecture.graph import Graph, Node, NodeType, list_consumers

MAX_GROUP_COUNT = 8
NODE_BYTES = 240  # the approximate size of the interpreter's records for one more node
ACTIVATION_TYPES = (NodeType.DEPTHWISE, NodeType.SHIFT, NodeType.SIGMOID, NodeType.MULTIPLY)


class _Chain(NamedTuple):
    indices: range
    source_size: int  # bytes
    wide_size: int  # of the convolution's output, and of the activation's gate if it has one
    output_size: int

    def estimate_peak(self, group_count: int) -> int:
        """Return the approximate bytes that the chain's tensors and its additional nodes occupy."""
        if group_count == 1:
            return max(self.source_size, self.output_size) + self.wide_size
        size = self.source_size + (self.wide_size + (group_count - 1) * self.output_size) // group_count
        return max(size, 2 * self.output_size) + NODE_BYTES * len(self.indices) * (group_count - 1)


def _find_chain(graph: Graph, consumers: list[list[int]], start: int) -> _Chain | None:
    first = graph[start]
    for index in range(start + 1, len(graph)):
        node = graph[index]
        if min(node.inputs) < start:
            return None
        if node.kind is NodeType.MEAN or (node.kind is NodeType.DEPTHWISE and node.stride != (1, 1)):
            if any(max(consumers[member]) > index for member in range(start, index)):
                return None
            source_size, wide_size, output_size = (math.prod(n.output) for n in (graph[first.inputs[0]], first, node))
            return _Chain(range(start, index + 1), source_size, wide_size * min(2, index - start), output_size)
        if node.kind not in ACTIVATION_TYPES or node.kernel != (1, 1):
            return None
    return None


def _choose_group_counts(graph: Graph) -> dict[_Chain, int]:
    """Return the fewest groups for each chain with which it needs no more RAM than some node must."""
    consumers = list_consumers(graph)
    starts = (index for index, node in enumerate(graph) if node.kind in (NodeType.CONV, NodeType.DENSE))
    chains = [chain for start in starts if (chain := _find_chain(graph, consumers, start))]
    peaks = {
        chain: [chain.estimate_peak(count) for count in range(1, MAX_GROUP_COUNT + 1)][
            : graph[chain.indices[0]].output.channels
        ]
        for chain in chains
    }
    members = {index for chain in chains for index in chain.indices}
    unsplit_peaks = (
        math.prod(node.output) + math.prod(graph[node.inputs[0]].output)
        for index, node in enumerate(graph)
        if node.operator and index not in members
    )
    limit = max([*unsplit_peaks, *map(min, peaks.values())])
    return {chain: next(i for i, peak in enumerate(values, 1) if peak <= limit) for chain, values in peaks.items()}


def split_large_maps(graph: Graph) -> Graph:
    """Return `graph` with each chain that would set the peak RAM repeated for groups of its channels."""
    splits = {chain.indices[0]: (chain, count) for chain, count in _choose_group_counts(graph).items() if count > 1}
    nodes: list[Node] = []
    new_indices: dict[int, int] = {}

    def append_node(index: int, node: Node) -> int:
        nodes.append(node._replace(inputs=tuple(new_indices[source] for source in node.inputs)))
        new_indices[index] = len(nodes) - 1
        return new_indices[index]

    for index, node in enumerate(graph):
        if index in splits:
            (chain, count), outputs = splits[index], []
            for start, end in itertools.pairwise(node.output.channels * group // count for group in range(count + 1)):
                for member in chain.indices:
                    shape = graph[member].output._replace(channels=end - start)
                    output = append_node(member, graph[member]._replace(output=shape, first_channel=start))
                outputs.append(output)
            nodes.append(Node(NodeType.CONCATENATE, tuple(outputs), graph[chain.indices[-1]].output))
            new_indices[chain.indices[-1]] = len(nodes) - 1
        elif index not in new_indices:
            append_node(index, node)
    return tuple(nodes)
