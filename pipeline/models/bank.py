"""The weight bank: one set of weights and optimizer state that every child reads and updates."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.architecture import Architecture, OperatorType, Unit, lower_architecture
from pipeline.models.parameters import initialize_parameter, initialize_statistics
from pipeline.runtime.seeds import derive_seed

UpdateFunction = Callable[[Sequence[Tensor]], None]  # changes the weights and the optimizer's state in place


class EntrySlice(NamedTuple):
    """The leading `shape` of the entry with this `name`."""

    name: str
    shape: tuple[int, ...]


def split_parameter(unit: Unit, parameter: str) -> tuple[int, list[EntrySlice]]:
    """Return the parameter's input channel axis, and its slice for each channel group along that axis."""
    shape = unit.parameters[parameter]
    if parameter == "operator.bias" or parameter.startswith("output_norm"):
        return 0, [EntrySlice(f"{unit.name}.{parameter}", shape)]
    axis = int(parameter == "operator.weight" and unit.kind is not OperatorType.DEPTHWISE)
    return axis, [
        EntrySlice(f"{unit.name}.{parameter}.{origin}", (*shape[:axis], width, *shape[axis + 1 :]))
        for origin, width in unit.channel_groups
    ]


def iterate_slices(architectures: Iterable[Architecture]) -> Iterator[tuple[Unit, str, EntrySlice]]:
    for architecture in architectures:
        for unit in lower_architecture(architecture):
            for parameter in unit.parameters:
                for entry_slice in split_parameter(unit, parameter)[1]:
                    yield unit, parameter, entry_slice


class Bank:
    """Entries are concatenated in `values`, so that a child is an index vector: a gather reads it, a scatter writes it.

    Row 0 of `values` and of each entry holds weights. The other `state_count` rows hold the optimizer's state.
    """

    def __init__(self, seed: int, init: str, device: torch.device, state_count: int = 1) -> None:
        self.seed, self.init, self.device, self.row_count = seed, init, device, 1 + state_count
        self.pretrained: Mapping[str, Tensor] = {}  # the initial values of a backbone's entries
        self.load_entries({})

    def load_entries(self, entries: Mapping[str, Tensor]) -> None:
        """Replace the contents. Rows of optimizer state that `entries` lack become zeros."""
        self.layout: dict[str, tuple[int, tuple[int, ...]]] = {}  # each entry's offset and shape
        self._indices: dict[Architecture, Tensor] = {}
        self.values = torch.zeros(
            self.row_count, sum(entry[0].numel() for entry in entries.values()), device=self.device
        )
        self.weights, offset = self.values[0], 0
        for name, entry in sorted(entries.items()):
            self.layout[name] = offset, tuple(entry.shape[1:])
            self.values[: len(entry), offset : offset + entry[0].numel()] = entry.flatten(1)
            offset += entry[0].numel()

    def get_entries(self) -> dict[str, Tensor]:
        """Return views, in the form that `load_entries` takes."""
        return {
            name: self.values[:, offset : offset + math.prod(shape)].unflatten(1, shape)
            for name, (offset, shape) in self.layout.items()
        }

    def allocate_entries(self, architectures: Iterable[Architecture]) -> None:
        """Create or enlarge the entries that `architectures` use. Existing values are kept."""
        self._indices.clear()
        shapes = {name: shape for name, (_, shape) in self.layout.items()}
        entries: dict[str, Tensor] = {}
        for unit, parameter, (name, shape) in iterate_slices(architectures):
            old_shape = shapes.get(name)
            new_shape = tuple(map(max, old_shape, shape)) if old_shape else shape
            if new_shape != old_shape:
                entries = entries or self.get_entries()
                generator = torch.Generator().manual_seed(derive_seed(self.seed, name, new_shape))
                entry = torch.zeros(self.row_count, *new_shape)
                entry[0] = initialize_parameter(unit, parameter, new_shape, self.init, generator, self.pretrained)
                if old_shape:
                    entry[:, *map(slice, old_shape)] = entries[name].cpu()
                entries[name], shapes[name] = entry, new_shape
        if entries:
            self.load_entries(entries)

    def get_indices(self, architecture: Architecture) -> Tensor:
        """Return the column of `values` for each flat weight of an allocated `architecture`."""
        if architecture not in self._indices:
            indices = []
            for unit in lower_architecture(architecture):
                for parameter in unit.parameters:
                    axis, slices = split_parameter(unit, parameter)
                    indices.append(np.concatenate(list(map(self._compute_slice_indices, slices)), axis).ravel())
            self._indices[architecture] = torch.from_numpy(np.concatenate(indices)).to(self.device)
        return self._indices[architecture]

    def _compute_slice_indices(self, entry_slice: EntrySlice) -> np.ndarray:
        offset, shape = self.layout[entry_slice.name]
        return np.arange(offset, offset + math.prod(shape)).reshape(shape)[*map(slice, entry_slice.shape)]

    def read_parameters(self, architecture: Architecture) -> tuple[Tensor, Tensor]:
        """Return a copy of the weights, and initial BN statistics: these depend on the child, so none are stored."""
        weights = self.weights.index_select(0, self.get_indices(architecture))
        return weights, initialize_statistics(architecture, self.device)

    def read_rows(self, architecture: Architecture) -> list[Tensor]:
        return [row.index_select(0, self.get_indices(architecture)) for row in self.values]

    def write_rows(self, architecture: Architecture, rows: Sequence[Tensor]) -> None:
        for row, values in zip(self.values, rows, strict=True):
            row.index_copy_(0, self.get_indices(architecture), values)

    def apply_update(self, architecture: Architecture, update: UpdateFunction, skip: Tensor) -> None:
        rows = self.read_rows(architecture)
        update(rows)
        self.write_rows(architecture, rows)
