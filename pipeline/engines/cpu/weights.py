"""Conversions between PyTorch's weight layout and the packed one: [vector of columns, tap, word, lane]."""

from pipeline.engines.cpu.arguments import DEPTHWISE, WEIGHT_GRADIENT, Batch, Step, get_buffer, get_range
from pipeline.engines.cpu.compilation import jit_inlined
from pipeline.engines.cpu.launch import Kernel
from pipeline.engines.cpu.matmul import Operand
from pipeline.engines.cpu.simd import (
    BF16,
    BF16_LOW,
    CACHE_LINE,
    FP32,
    LANES,
    VECTOR_BYTES,
    as_float_pointer,
    count_vectors,
    count_words,
    get_item_size,
    load_prefix,
    load_strided,
    splat,
    store,
)


@jit_inlined
def _count_tap_words(step: Step, channels: int, encoding: int) -> int:
    return 1 if step.kind == DEPTHWISE else count_words(channels, encoding)


@jit_inlined
def locate_weights(step: Step, address: int, channels: int, encoding: int) -> Operand:
    """Return the packed weights at `address`, for a sum over `channels`."""
    size = step.kernel_height * step.kernel_width * _count_tap_words(step, channels, encoding) * VECTOR_BYTES
    return Operand(address, size | CACHE_LINE)  # so that the vectors map to different cache sets


@jit_inlined
def _get_tap_start(step: Step, tap: int) -> int:
    return step.weight_start + tap // step.kernel_width * step.stored_kernel_width + tap % step.kernel_width


@Kernel
def pack_weights(step: Step, batch: Batch, part: int, part_count: int) -> None:
    """The columns are the filters, or in the backward pass the input channels."""
    encoding, depth = (FP32, 1) if step.kind == DEPTHWISE else (batch.encoding, step.channels)
    depth_stride, columns, column_stride = 4 * step.stored_taps, step.filters, 4 * step.stored_taps * depth
    if batch.is_backward and step.kind != DEPTHWISE:
        depth, depth_stride, columns, column_stride = columns, column_stride, depth, depth_stride
    packed, words = (
        locate_weights(step, batch.packed + step.packed, depth, encoding),
        _count_tap_words(step, depth, encoding),
    )
    first, end = get_range(count_vectors(columns), part, part_count)
    for vector in range(first, end):
        count = min(LANES, columns - vector * LANES)
        for tap in range(step.kernel_height * step.kernel_width):
            source = batch.weights + 4 * _get_tap_start(step, tap) + vector * LANES * column_stride
            target = packed.address + vector * packed.vector_stride + tap * words * VECTOR_BYTES
            for word in range(depth * get_item_size(encoding) // 4, words):
                store(target + word * VECTOR_BYTES, FP32, splat(0))
            for index in range(depth):
                address = source + index * depth_stride
                value = (
                    load_prefix(address, count) if column_stride == 4 else load_strided(address, column_stride, count)
                )
                if encoding == BF16:
                    store(target + (index >> 1) * VECTOR_BYTES, BF16_LOW + (index & 1), value)
                else:
                    store(target + index * VECTOR_BYTES, FP32, value)


@Kernel
def reduce_weight_gradients(step: Step, batch: Batch, part: int, part_count: int) -> None:
    """Add the threads' packed weight gradients, in order, to `batch.gradient`."""
    encoding = BF16_LOW if batch.encoding == BF16 else FP32  # of the inputs, whose words are the rows
    depth, words = 1 if step.kind == DEPTHWISE else step.channels, _count_tap_words(step, step.channels, encoding)
    first, end = get_range(step.filters, part, part_count)
    for thread in range(batch.thread_count):
        packed = locate_weights(step, get_buffer(batch, thread, WEIGHT_GRADIENT), step.channels, encoding)
        for column in range(first, end):
            source = as_float_pointer(packed.address + column // LANES * packed.vector_stride + 4 * (column % LANES))
            for tap in range(step.kernel_height * step.kernel_width):
                target = as_float_pointer(
                    batch.gradient + 4 * (_get_tap_start(step, tap) + column * depth * step.stored_taps)
                )
                for index in range(depth):
                    target[index * step.stored_taps] += source[(tap * words + index) * LANES]
