"""The working memory that all engines on a thread share, and the placement of feature maps in it."""

import mmap
import threading
from bisect import insort
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from pipeline.engines.cpu.fusion import FusedNetwork


def _map_memory(size: int) -> np.ndarray:
    """Unlike the heap, a mapping returns to the system as soon as a larger one replaces it."""
    try:
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"Cannot allocate {size} bytes for the feature maps.") from error
    with suppress(OSError):  # Linux may be built without transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


class Arena(threading.local):
    """It never shrinks. A pass reads only what it has written, so the contents need no clearing."""

    memory = np.empty(0, np.uint8)
    owner: object = None  # the training pass whose feature maps it contains

    def reserve(self, size: int) -> np.ndarray:
        self.owner = None
        if len(self.memory) < size:
            self.memory = np.empty(0, np.uint8)
            self.memory = _map_memory(size + size // 4)  # untouched pages cost nothing
        return self.memory


ARENA = Arena()


class _Allocator:
    """First-fit allocation of offsets."""

    def __init__(self) -> None:
        self.gaps: list[tuple[int, int]] = [(0, 2**62)]  # sorted starts and ends
        self.peak = 0

    def allocate(self, size: int) -> int:
        index, (start, end) = next(gap for gap in enumerate(self.gaps) if gap[1][1] - gap[1][0] >= size)
        self.gaps[index : index + 1] = [(start + size, end)] * (start + size < end)
        self.peak = max(self.peak, start + size)
        return start

    def release(self, start: int, size: int) -> None:
        end = start + size
        for gap in [gap for gap in self.gaps if gap[1] == start or gap[0] == end]:
            self.gaps.remove(gap)
            start, end = min(start, gap[0]), max(end, gap[1])
        insort(self.gaps, (start, end))


def place_feature_maps(network: FusedNetwork, sizes: Sequence[int], training: bool) -> tuple[list[int], list[int], int]:
    """Return the offsets of each feature map's values and gradient, and the total size, all for one image.

    Memory is reused after its last read. In training that is in the backward pass of the operation that wrote it.
    """
    allocator, values, gradients = _Allocator(), [0] * len(sizes), dict[int, int]()
    for mask in network.dropout_masks:
        values[mask] = allocator.allocate(sizes[mask])
    for step, operation in enumerate(network.operations):
        values[operation.output] = allocator.allocate(sizes[operation.output])
        for index in () if training else operation.list_inputs():
            if network.last_readers[index] == step:
                allocator.release(values[index], sizes[index])
    for operation in reversed(network.operations) if training else ():
        for index in operation.output, *operation.list_inputs():
            if index not in gradients:
                gradients[index] = allocator.allocate(sizes[index])
        for offset in values[operation.output], gradients[operation.output]:
            allocator.release(offset, sizes[operation.output])
    return values, [gradients.get(index, 0) for index in range(len(sizes))], allocator.peak
