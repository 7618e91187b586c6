"""The base class of update rules that take many kernels. On CUDA they can be replayed from a graph."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from pipeline.training.optimizers.base import Optimizer


class CaptureContext:
    """The stream and the memory pool that all optimizers' graphs on a device share. No result stays in the pool."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.first_graph: torch.cuda.CUDAGraph | None = None  # keeps the pool alive


_get_capture_context = cache(CaptureContext)


@cache
def _allocate_workspace(device: torch.device, size_exponent: int) -> Tensor:
    """Return memory that optimizers of similar sizes share, so that a cached optimizer holds little of its own."""
    return torch.empty(2**size_exponent, device=device)


class GraphedOptimizer(Optimizer):
    graph: torch.cuda.CUDAGraph | None = None
    has_run = False

    @abstractmethod
    def update_rows(self, rows: Sequence[Tensor], gradient: Tensor, learning_rate: Tensor) -> None:
        """Update `rows` in place, without synchronising with the device."""

    def apply_update(self, rows: Sequence[Tensor], gradient: Tensor, learning_rate: float, skip: Tensor) -> None:
        if self.device.type == "cuda":
            self._update_in_workspace(rows, gradient, learning_rate, skip.bool())
        elif not skip.item():
            self.update_rows(rows, gradient, gradient.new_full((), learning_rate))

    def _update_in_workspace(
        self, rows: Sequence[Tensor], gradient: Tensor, learning_rate: float, skip: Tensor
    ) -> None:
        """Update a copy at a fixed address. A skipped step discards the copy, and any NaN with it."""
        size = (len(rows) + 1) * len(gradient)
        workspace = _allocate_workspace(self.device, size.bit_length())
        *new_rows, static_gradient = torch.stack([*rows, gradient], out=workspace[:size].view(-1, len(gradient)))
        self._run_graph(new_rows, static_gradient, workspace[size].fill_(learning_rate))
        for row, new_row in zip(rows, new_rows, strict=True):
            torch.where(skip, row, new_row, out=row)

    def _run_graph(self, rows: Sequence[Tensor], gradient: Tensor, learning_rate: Tensor) -> None:
        """The first call runs eagerly, because cuBLAS cannot initialise during a capture."""
        if not (self.use_graph and self.has_run):
            self.update_rows(rows, gradient, learning_rate)
            self.has_run = True
            return
        with torch.cuda.device(self.device):
            self.graph = self.graph or self._capture_graph(rows, gradient, learning_rate)
            self.graph.replay()

    def _capture_graph(self, rows: Sequence[Tensor], gradient: Tensor, learning_rate: Tensor) -> torch.cuda.CUDAGraph:
        graph, context = torch.cuda.CUDAGraph(), _get_capture_context(self.device)
        with torch.cuda.stream(context.stream):
            pool = context.first_graph.pool() if context.first_graph else None
            graph.capture_begin(pool=pool, capture_error_mode="relaxed")
            try:
                self.update_rows(rows, gradient, learning_rate)
            finally:
                graph.capture_end()
        context.first_graph = context.first_graph or graph
        return graph
