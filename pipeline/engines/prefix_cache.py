"""The cache through which networks share the results of their common first layers."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

DEFAULT_CAPACITY_BYTES = 512 * 2**20


class PrefixCache:
    """Maps keys to sequences of arrays, and evicts the least recently used."""

    def __init__(self, capacity_bytes: int = DEFAULT_CAPACITY_BYTES) -> None:
        self.capacity_bytes, self.size_bytes = capacity_bytes, 0
        self._entries: OrderedDict[bytes, Sequence[np.ndarray]] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def read_entry(self, key: bytes) -> Sequence[np.ndarray]:
        self._entries.move_to_end(key)
        return self._entries[key]

    def write_entry(self, key: bytes, arrays: Sequence[np.ndarray]) -> None:
        """`key` must be new."""
        self._entries[key] = arrays
        self.size_bytes += sum(array.nbytes for array in arrays)
        while self.size_bytes > self.capacity_bytes:
            self.size_bytes -= sum(array.nbytes for array in self._entries.popitem(last=False)[1])
