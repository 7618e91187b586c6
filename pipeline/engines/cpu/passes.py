"""`Pass`: a plan, bound to the arena and to the tensors of one call."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import dropout, pad

from pipeline.engines.cpu.arena import ARENA
from pipeline.engines.cpu.arguments import BUFFER_COUNT, Batch, View
from pipeline.engines.cpu.launch import sync_thread_count
from pipeline.engines.cpu.plan import Plan, compute_plane_stride
from pipeline.engines.cpu.simd import LANES


class Pass:
    def __init__(
        self, plan: Plan, weights: Tensor, statistics: Tensor, max_images: int, momentum: float | None
    ) -> None:
        self.plan, self.thread_count = plan, min(sync_thread_count(), max_images)
        scratch_bytes = self.thread_count * BUFFER_COUNT * plan.buffer_bytes
        memory = ARENA.reserve(plan.packed_bytes + scratch_bytes + max_images * plan.image_bytes)
        self.memory, self.momentum = memory[plan.packed_bytes + scratch_bytes :], np.array([momentum or 0], np.float32)
        self.batch = Batch(
            image_count=0,
            thread_count=self.thread_count,
            encoding=plan.encoding,
            is_backward=False,
            uses_batch_statistics=momentum is not None,
            momentum=self.momentum.ctypes.data,
            views=0,
            weights=weights.data_ptr(),
            gradient=0,
            means=statistics[0].data_ptr(),
            variances=statistics[1].data_ptr(),
            packed=memory.ctypes.data,
            scratch=memory.ctypes.data + plan.packed_bytes,
            buffer_bytes=plan.buffer_bytes,
        )

    def bind_images(self, count: int, images: Tensor | None, dropout_probability: float = 0) -> None:
        """`images` may be None if the first step does not run. The backward pass reads them again."""
        if count != self.batch.image_count:
            self.views = self.plan.locate_views(self.memory.ctypes.data, count)
            self.batch = self.batch._replace(
                image_count=count, thread_count=min(self.thread_count, count), views=self.views.ctypes.data
            )
        if images is not None:
            self.images = images.to("cpu", torch.float32).contiguous()
            self.views[0, View._fields.index("values")] = self.images.data_ptr()
        for index in self.plan.network.dropout_masks:
            self.write_vectors(
                self.plan.values,
                index,
                dropout(torch.ones(count, self.plan.network.shapes[index].channels), dropout_probability),
            )

    def get_planes(self, offsets: Sequence[int], index: int) -> np.ndarray:
        """Return the bytes of a feature map's values or gradient, as [plane, image, byte]."""
        count, size = self.batch.image_count, self.plan.plane_bytes[index]
        shape = self.plan.get_plane_shape(index, count)
        return np.ndarray(
            shape, np.uint8, self.memory, offsets[index] * count, (compute_plane_stride(size, count), size, 1)
        )

    def write_vectors(self, offsets: Sequence[int], index: int, vectors: Tensor) -> None:
        """Write N x channels `vectors` to an FP32 feature map with one pixel."""
        padded = pad(vectors, (0, -vectors.shape[1] % LANES)).numpy()
        self.get_planes(offsets, index).view(np.float32)[:] = padded.reshape(len(vectors), -1, LANES).swapaxes(0, 1)

    def read_features(self) -> Tensor:
        index, count = self.plan.network.features, self.batch.image_count
        padded = self.get_planes(self.plan.values, index).view(np.float32).swapaxes(0, 1).reshape(count, -1)
        return torch.from_numpy(padded[:, : self.plan.network.shapes[index].channels].copy())
