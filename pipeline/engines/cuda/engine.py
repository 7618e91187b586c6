"""`CudaEngine`: copies weights, statistics and images in and out of an arena that all engines on a device share."""

from collections.abc import Sequence
from functools import cache, cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from pipeline.architecture import Architecture, Unit, lower_architecture
from pipeline.engines.cuda.batch_norm import MEAN
from pipeline.engines.cuda.graphs import GraphRunner
from pipeline.engines.cuda.layout import Layout
from pipeline.engines.cuda.passes import Passes
from pipeline.engines.cuda.support import find_unsupported_mobile_unit, supports_operator
from pipeline.engines.cuda.tiling import DeviceProperties
from pipeline.engines.fused import FusedEngine


class CapturedGraphs:
    """One network's passes for one batch size. Each is captured as a CUDA graph on its second call."""

    def __init__(self, passes: Passes, device: torch.device) -> None:
        self.passes, self.device, layout = passes, device, passes.layout
        self.features, self.feature_gradient = (
            passes.get_view(role, layout.features) for role in ("values", "gradient")
        )
        self.moments = passes.norms[MEAN.value :]
        # A batch's variance is the biased estimate, and the running variance is the unbiased one.
        pixels = passes.image_count * np.array(layout.norm_pixels, float)
        factors = pixels / np.maximum(1, pixels - 1)
        self.bessel_correction = _copy_to_device(np.stack([np.ones_like(factors), factors]).astype(np.float32), device)

    @cached_property
    def forward(self) -> GraphRunner:
        return GraphRunner(self.passes.build_forward_steps(training=True), self.device)

    @cached_property
    def backward(self) -> GraphRunner:
        return GraphRunner(self.passes.build_backward_steps(), self.device)

    @cached_property
    def predict(self) -> GraphRunner:
        return GraphRunner(self.passes.build_forward_steps(training=False), self.device)


def _copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


class Arena:
    """Working memory that never shrinks. A pass reads only what it has written, so the contents need no clearing."""

    def __init__(self, device: torch.device) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8, device=device)
        self.graphs: WeakKeyDictionary[CudaEngine, dict[int, CapturedGraphs]] = WeakKeyDictionary()
        self.owner: CapturedGraphs | None = None  # whose training pass it contains
        self.properties = DeviceProperties(2, has_large_shared_memory=True)  # for the interpreter
        if self.memory.is_cuda:
            gpu = torch.cuda.get_device_properties(device)
            self.properties = DeviceProperties(gpu.multi_processor_count, has_large_shared_memory=gpu.major in (9, 10))

    def reserve(self, size: int) -> Tensor:
        if len(self.memory) < size:
            self.graphs.clear()  # the graphs have captured the old addresses
            self.memory, self.owner = self.memory.new_empty(0), None
            self.memory = self.memory.new_empty(size + size // 4)
        return self.memory


get_arena = cache(Arena)


class CudaEngine(FusedEngine[CapturedGraphs]):
    """An `Engine` for NVIDIA GPUs. With TRITON_INTERPRET=1 it also runs on the CPU, slowly, for tests."""

    def __init__(self, architecture: Architecture, device: torch.device, bf16: bool) -> None:
        super().__init__(architecture, device, bf16)
        self.layout, self.arena = Layout(lower_architecture(architecture)), get_arena(device)
        self.packed_indices = _copy_to_device(self.layout.packed_indices, device)
        self.statistics_columns = _copy_to_device(self.layout.statistics_columns, device)
        self.feature_columns = _copy_to_device(self.layout.features.get_channel_columns(), device)

    @classmethod
    def find_unsupported(cls, architecture: Architecture, bf16: bool) -> str | None:
        if reason := super().find_unsupported(architecture, bf16):
            return reason
        unit = find_unsupported_mobile_unit(lower_architecture(architecture))
        return f"the unit {unit.name}" if unit else None

    @staticmethod
    def supports_unit(unit: Unit, owns_inputs: bool, consumers: Sequence[Unit]) -> bool:
        return supports_operator(unit, owns_inputs, consumers)

    def _get_graphs(self, image_count: int) -> CapturedGraphs:
        arena = self.arena
        if image_count not in arena.graphs.get(self, ()):
            passes = Passes(self.layout, image_count, self.dtype, arena.properties, arena.reserve)
            arena.graphs.setdefault(self, {})[image_count] = CapturedGraphs(passes, self.device)
        return arena.graphs[self][image_count]

    def _forward_features(
        self, weights: Tensor, statistics: Tensor, images: Tensor, momentum: float | None
    ) -> tuple[CapturedGraphs, Tensor]:
        graphs = self._get_graphs(len(images))
        self.arena.owner = None if momentum is None else graphs
        graphs.passes.packed.zero_().index_copy_(0, self.packed_indices, weights[: self.classifier_start])
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):  # Triton uses the current device
            graphs.passes.build_image_step(images)()
        if momentum is None:
            graphs.moments.zero_().index_copy_(1, self.statistics_columns, statistics)
            graphs.predict()
        else:
            graphs.forward()
            moments = graphs.moments.index_select(1, self.statistics_columns)
            statistics.lerp_(moments * graphs.bessel_correction, momentum)
        return graphs, graphs.features.index_select(1, self.feature_columns).float()

    def _owns_arena(self, graphs: CapturedGraphs) -> bool:
        return graphs is self.arena.owner

    def _backward_features(self, graphs: CapturedGraphs, feature_gradient: Tensor, gradient: Tensor) -> None:
        graphs.feature_gradient.zero_().index_copy_(1, self.feature_columns, feature_gradient.to(self.dtype))
        graphs.backward()
        torch.index_select(graphs.passes.packed_gradient, 0, self.packed_indices, out=gradient[: self.classifier_start])
