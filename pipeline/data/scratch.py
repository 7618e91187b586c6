"""Reads the scratch file of decoded pixels in blocks. A memory map would make the whole file resident."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.storage.dataset import BLOCK_BYTES, Shape


@dataclass
class ScratchFile:
    """A file of uint8 images, one of `shape` in each row."""

    path: Path
    shape: Shape

    def iterate_blocks(self, rows: np.ndarray) -> Iterator[bytes]:
        """Yield the pixels of `rows`, in that order, in blocks of whole images."""
        row_bytes = math.prod(self.shape)
        step = max(1, BLOCK_BYTES // row_bytes)
        with self.path.open("rb", buffering=0) as file:
            for start in range(0, len(rows), step):
                block = []
                for row in rows[start : start + step].tolist():
                    file.seek(row * row_bytes)
                    block.append(file.read(row_bytes))
                yield b"".join(block)

    def scan_blocks(self, rows: np.ndarray) -> Iterator[bytes]:
        """Like `iterate_blocks`, but in file order, which takes far fewer reads."""
        row_bytes = math.prod(self.shape)
        step = max(1, BLOCK_BYTES // row_bytes)
        is_selected = np.bincount(rows) > 0
        with self.path.open("rb") as file:
            for start in range(0, len(is_selected), step):
                mask = is_selected[start : start + step]
                yield np.frombuffer(file.read(len(mask) * row_bytes), np.uint8).reshape(-1, row_bytes)[mask].tobytes()

    def read_images(self, rows: np.ndarray) -> np.ndarray:
        return np.frombuffer(b"".join(self.iterate_blocks(rows)), np.uint8).reshape(-1, *self.shape)
