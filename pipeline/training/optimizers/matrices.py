"""The layout of a network's weight matrices as zero-padded batches of similar shapes."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.architecture import Architecture, UnitRole, lower_architecture

# The MACs of padding, in one Newton-Schulz iteration, that take as long as the kernel launches of another batch.
CUDA_LAUNCH_MACS = 50_000_000
CPU_LAUNCH_MACS = 200_000
CUDA_ALIGNMENT = 8  # of both sides, for the tensor cores


class Matrix(NamedTuple):
    """A parameter, as outputs by all other dimensions, at `offset` in the flat weights."""

    offset: int
    shape: tuple[int, int]


class BatchShape(NamedTuple):
    matrix_count: int
    row_count: int
    column_count: int

    @property
    def macs(self) -> int:
        return self.matrix_count * self.row_count**2 * (2 * self.column_count + self.row_count)


def iterate_matrices(architecture: Architecture) -> Iterator[Matrix]:
    """Yield the parameters with two or more dimensions, except the classifier's."""
    offset = 0
    for unit in lower_architecture(architecture):
        for shape in unit.parameters.values():
            if len(shape) >= 2 and unit.role is not UnitRole.CLASSIFIER:
                yield Matrix(offset, (shape[0], math.prod(shape[1:])))
            offset += math.prod(shape)


def group_matrices(matrices: Sequence[Matrix], launch_macs: int, alignment: int) -> list[BatchShape]:
    """Split `matrices`, sorted by shorter side, into consecutive batches with no more rows than columns."""
    batches: list[BatchShape] = []
    for matrix in matrices:
        single = BatchShape(1, *sorted(-(-side // alignment) * alignment for side in matrix.shape))
        if batches:
            last = batches[-1]
            merged = BatchShape(last.matrix_count + 1, single.row_count, max(last.column_count, single.column_count))
            if merged.macs <= last.macs + single.macs + launch_macs:
                batches[-1] = merged
                continue
        batches.append(single)
    return batches


class MatrixLayout:
    """Maps a flat vector to the padded batches, followed by the values that belong to no matrix."""

    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        matrices = sorted(iterate_matrices(architecture), key=lambda matrix: sorted(matrix.shape))
        tuning = (CUDA_LAUNCH_MACS, CUDA_ALIGNMENT) if device.type == "cuda" else (CPU_LAUNCH_MACS, 1)
        self.batch_shapes = group_matrices(matrices, *tuning)
        padded_shapes = [shape[1:] for shape in self.batch_shapes for _ in range(shape.matrix_count)]
        positions, start = np.full(sum(unit.param_count for unit in lower_architecture(architecture)), -1), 0
        for (offset, shape), (row_count, column_count) in zip(matrices, padded_shapes, strict=True):
            padded = start + np.arange(min(shape))[:, None] * column_count + np.arange(max(shape))
            positions[offset : offset + padded.size] = (padded.T if shape[0] > shape[1] else padded).ravel()
            start += row_count * column_count
        other_indices = np.flatnonzero(positions < 0)
        positions[other_indices] = start + np.arange(len(other_indices))
        self.sizes = [*map(math.prod, self.batch_shapes), len(other_indices)]
        self.positions = torch.from_numpy(positions).to(device)
        self.other_indices = torch.from_numpy(other_indices).to(device)

    def pack_values(self, values: Tensor) -> Tensor:
        return values.new_zeros(sum(self.sizes)).index_copy_(0, self.positions, values)

    def get_batches(self, packed: Tensor) -> list[Tensor]:
        """Return views of `packed`."""
        return [chunk.view(shape) for chunk, shape in zip(packed.split(self.sizes), self.batch_shapes, strict=False)]

    def unpack_values(self, packed: Tensor, out: Tensor) -> None:
        torch.index_select(packed, 0, self.positions, out=out)
