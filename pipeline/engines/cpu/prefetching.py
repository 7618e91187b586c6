"""A queue of memory ranges that the matrix multiplication prefetches, so that memory transfers overlap with arithmetic.

A queue is int64 pairs: the address of the current range and that after the last; the stride between prefetched
addresses, and an unused value; and then each range's start and end.
"""

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils

from pipeline.engines.cpu.arguments import Batch, Step, load_view
from pipeline.engines.cpu.compilation import jit_inlined, jit_internal
from pipeline.engines.cpu.simd import CACHE_LINE, I32, I64, count_vectors, count_words, emit_pointer
from pipeline.engines.cpu.tiles import Band, get_planes, get_row_offset, get_valid_rows
from pipeline.engines.cpu.winograd_transforms import POINT_COUNT

binding.initialize_native_asmparser()

PAIR_BYTES, HEADER_PAIRS = 16, 2
FMAS_PER_PREFETCH = 12  # in the matrix multiplication's inner loop
RATE_MARGIN = 1.5  # compensates for the instructions that are unused at the end of each range


def emit_queue_step(builder: ir.IRBuilder, queue: ir.Value, count: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Remove the memory for `count` prefetch instructions from `queue`. Return its address and their stride."""

    def load_pair(address: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
        pointer = emit_pointer(builder, address, I64)
        return pointer, builder.load(pointer), builder.load(builder.gep(pointer, [I64(1)]))

    queue_pointer, current, last = load_pair(queue)
    address, stride = cgutils.alloca_once_value(builder, queue), cgutils.alloca_once_value(builder, I64(0))
    with builder.if_then(builder.icmp_signed("<", current, last)):
        range_pointer, start, end = load_pair(current)
        builder.store(start, address)
        builder.store(load_pair(builder.add(queue, I64(PAIR_BYTES)))[1], stride)
        stop = builder.add(start, builder.mul(builder.load(stride), count))
        builder.store(stop, range_pointer)
        with builder.if_then(builder.icmp_signed(">", stop, end)):
            size, divisor = (builder.trunc(each, I32) for each in (builder.sub(end, start), count))
            builder.store(builder.zext(builder.add(builder.udiv(size, divisor), I32(1)), I64), stride)
            builder.store(builder.add(current, I64(PAIR_BYTES)), queue_pointer)
    return builder.load(address), builder.load(stride)


def emit_prefetches(builder: ir.IRBuilder, address: ir.Value, stride: ir.Value, count: int) -> ir.Value:
    """Prefetch `count` addresses, and return the next one.

    This is assembly without declared side effects, because `llvm.prefetch` makes LLVM spill the accumulators.
    """
    assembly = "prefetcht1 ($0); add $2, $0;" * count
    return builder.asm(
        ir.FunctionType(I64, [I64, I64]), assembly, "=&r,0,r,~{flags}", [address, stride], side_effect=False
    )


@jit_inlined
def make_queue(step: Step) -> np.ndarray:
    plane_count = count_vectors(step.channels) + step.input_count + count_vectors(step.filters)
    return np.empty((HEADER_PAIRS + 2 * plane_count, 2), np.int64)


@jit_internal
def queue_next_band(step: Step, batch: Batch, queue: np.ndarray, output_band: Band, input_band: Band) -> None:
    """Replace the contents of `queue` with the memory that follows the bands in each plane that `step` uses."""
    length, total_bytes = HEADER_PAIRS, 0
    for index in range(step.input_count + 1):
        view, band, stride = load_view(step, batch, index), input_band, step.stride
        if index == step.input_count:
            band, stride = output_band, 1
        start = get_row_offset(view, band, band.image_count - 1, get_valid_rows(band)[1])
        size = band.image_count * min(band.height, step.band_rows * stride) * band.width * view.pixel_stride
        first_plane, end_plane = get_planes(band, view.channels)
        for kind in range(1 + (batch.is_backward and not view.is_image)):
            for plane in range(first_plane, end_plane):
                address = (view.gradient if kind else view.values) + plane * view.plane_stride + start
                queue[length, 0], queue[length, 1] = address, address + size
                length, total_bytes = length + 1, total_bytes + size
    address = np.int64(queue.ctypes.data)
    queue[0, 0], queue[0, 1] = address + PAIR_BYTES * HEADER_PAIRS, address + PAIR_BYTES * length
    product_count = 1 + (batch.is_backward and not load_view(step, batch, 0).is_image)
    fma_count = (
        step.kernel_height
        * step.kernel_width
        * count_words(step.channels, batch.encoding)
        * count_vectors(step.filters)
    )
    fma_count *= product_count * output_band.image_count * step.band_rows * step.out_width
    if step.segment_width:
        fma_count = fma_count * POINT_COUNT // (step.kernel_width * step.segment_width)
    queue[1, 0] = min(CACHE_LINE, 1 + int(RATE_MARGIN * FMAS_PER_PREFETCH * total_bytes / fma_count))
