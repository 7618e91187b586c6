"""The records that the kernels read from memory. Every field is an int64, and addresses and strides are in bytes."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from pipeline.engines.cpu.compilation import define_intrinsic, jit_inlined
from pipeline.engines.cpu.simd import I64, INTEGER, VECTOR_BYTES, as_float_pointer, emit_pointer

CONV, DEPTHWISE, POOL = range(3)
ABSENT = -1  # in place of an offset

# A channel table has TABLE_ROWS vectors for each vector of channels. These are the rows of the three kinds of table.
TABLE_ROWS = 4
SCALE, SHIFT, NORM_MEAN, INVERSE_STD = range(TABLE_ROWS)  # `View.norms`
MEAN, VARIANCE, SLOPE, OFFSET = range(TABLE_ROWS)  # `View.moments`
FIRST_SUM, SECOND_SUM, PIVOT = range(3)  # a thread's sums
TABLE_BYTES = TABLE_ROWS * VECTOR_BYTES

BUFFER_COUNT = 9  # for each thread
INPUT, RESULT, GRADIENT, AUXILIARY, WEIGHT_GRADIENT, SUMS, WINDOWS, POINT_WEIGHTS, POINT_WEIGHT_GRADIENT = range(
    BUFFER_COUNT
)


class View(NamedTuple):
    """A feature map, as one step reads or writes it. A step reads `activation(values * scale + shift) * gate`."""

    values: int  # the first four fields are addresses in the arena
    gradient: int
    gate: int  # an FP32 feature map of one pixel
    gate_gradient: int
    plane_stride: int
    gate_stride: int  # between the gate's planes
    has_gate: int
    is_image: int  # the caller's FP32 images, which are [image, row, column, channel]
    is_interleaved: int  # whether its tile is, as for an image or a concatenation that splits a vector
    channels: int
    pixel_stride: int
    encoding: int
    moments: int  # the address of the feature map's channel table
    norms: int  # the address of the view's own channel table
    sums: int  # the offset of its channel table in a thread's SUMS
    first_channel: int  # in the concatenated input
    minimum: int  # this and the next are the activation's limits, as the bits of an fp32
    maximum: int
    is_hardsigmoid: int
    is_hardswish: int
    accumulates: int  # whether a later step has already written to `gradient`
    scale_start: int  # in the weights: BN's weight
    shift_start: int  # in the weights: BN's bias, or the producer's
    statistics_start: int
    updates_statistics: int  # one of the views that share a BN does


class Step(NamedTuple):
    """One operator. A pooling adds inputs that have the same `first_channel`, so it also implements addition."""

    kind: int
    views: int  # the offset from `Batch.views` of the inputs, which the output follows
    input_count: int
    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    filters: int
    kernel_height: int  # without the taps that only ever read padding
    kernel_width: int
    stride: int
    dilation: int
    segment_width: int  # the outputs of one transform of Winograd's algorithm, or 0 for a direct convolution
    band_images: int  # a band is either several whole images, or `band_rows` output rows of one
    band_rows: int
    weight_start: int  # of the first tap that is used
    stored_kernel_width: int
    stored_taps: int
    packed: int  # the offset from `Batch.packed` of its packed weights
    sums_bytes: int
    needs_moments: int
    shares_tile: int  # whether the input replaces its gradient in one tile, in a convolution's backward pass
    is_small_depthwise: int  # whether `run_small_depthwise_backward` is the faster kernel


class Batch(NamedTuple):
    """The arguments that all steps of one pass share."""

    image_count: int
    thread_count: int
    encoding: int  # of the convolutions' operands
    is_backward: int
    uses_batch_statistics: int
    momentum: int  # the address of an fp32; the fields up to `scratch` are addresses too
    views: int
    weights: int
    gradient: int
    means: int
    variances: int
    packed: int
    scratch: int
    buffer_bytes: int


def _define_loader(record: Any) -> Any:
    def load_record(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return builder.load(emit_pointer(builder, address, ir.ArrayType(I64, len(record._fields))))

    return define_intrinsic(types.NamedUniTuple(INTEGER, len(record._fields), record)(INTEGER))(load_record)


_load_view, load_step, load_batch = map(_define_loader, (View, Step, Batch))
VIEW_BYTES = 8 * len(View._fields)


@jit_inlined
def load_view(step: Step, batch: Batch, index: int) -> View:
    """Return input `index` of `step`. The index `step.input_count` is its output."""
    return _load_view(batch.views + step.views + index * VIEW_BYTES)


@jit_inlined
def get_buffer(batch: Batch, thread: int, index: int) -> int:
    return batch.scratch + (thread * BUFFER_COUNT + index) * batch.buffer_bytes


@jit_inlined
def get_range(count: int, part: int, part_count: int) -> tuple[int, int]:
    """Split `count` items evenly. Return the first index of `part`, and the index after its last."""
    return count * part // part_count, count * (part + 1) // part_count


@jit_inlined
def get_channel(table: int, channel: int) -> Any:
    """Return a pointer to `channel` in a channel table. Row `r` is at the index `r * LANES`."""
    return as_float_pointer(table + 4 * channel // VECTOR_BYTES * TABLE_BYTES + 4 * channel % VECTOR_BYTES)
