"""The transfers between feature maps and tiles, into which all elementwise operations are fused."""

from typing import Any

from pipeline.engines.cpu.activations import activate, backpropagate
from pipeline.engines.cpu.arguments import (
    FIRST_SUM,
    NORM_MEAN,
    OFFSET,
    PIVOT,
    SCALE,
    SECOND_SUM,
    SHIFT,
    SLOPE,
    SUMS,
    TABLE_BYTES,
    Batch,
    Step,
    View,
    get_buffer,
    get_range,
    load_view,
)
from pipeline.engines.cpu.compilation import jit_inlined, jit_internal
from pipeline.engines.cpu.simd import (
    BF16,
    FP32,
    LANES,
    VECTOR_BYTES,
    accumulate,
    count_vectors,
    fill_zeros,
    fma,
    get_item_size,
    load,
    load_prefix,
    make_opaque,
    prefetch,
    splat,
    store,
)
from pipeline.engines.cpu.tiles import (
    Band,
    Block,
    Tile,
    count_pixels,
    define_traversal,
    get_planes,
    get_row_offset,
    get_valid_rows,
)

PREFETCH_BYTES = 4096  # ahead in a plane


@jit_inlined
def _locate_row(table: int, plane: int, row: int) -> int:
    return table + plane * TABLE_BYTES + row * VECTOR_BYTES


@jit_inlined
def _load_row(table: int, plane: int, row: int) -> Any:
    return load(_locate_row(table, plane, row), FP32)


@jit_inlined
def _add_sums(sums: int, plane: int, totals: tuple[Any, Any]) -> None:
    accumulate(_locate_row(sums, plane, FIRST_SUM), totals[0])
    accumulate(_locate_row(sums, plane, SECOND_SUM), totals[1])


@jit_inlined
def _load_norm(view: View, plane: int) -> tuple[Any, Any, Any]:
    """Return the scale, the shift and the mean."""
    return (
        _load_row(view.norms, plane, SCALE),
        _load_row(view.norms, plane, SHIFT),
        _load_row(view.norms, plane, NORM_MEAN),
    )


@jit_inlined
def _get_gate_offset(view: View, image: int, plane: int) -> int:
    return plane * view.gate_stride + image * VECTOR_BYTES


@jit_inlined
def _load_gate(view: View, block: Block) -> Any:
    return load(view.gate + _get_gate_offset(view, block.image, block.plane), FP32) if view.has_gate else splat(1)


@jit_inlined
def _start_row(view: View, block: Block, row: int) -> tuple[int, int, int]:
    """Return the addresses of the row's first value, of the value after its last, and of its first pixel in the tile.

    The loops compare addresses, and their row index is opaque, so that LLVM does not unroll them.
    """
    start = view.values + block.offset + row * block.row_stride
    return start, start + block.width * block.pixel_stride, block.tile.origin + row * block.tile.row_stride


@define_traversal
def read_input(view: View, block: Block, sums: int) -> None:
    """tile = activation(values * scale + shift) * gate"""
    (scale, shift, _), gate = _load_norm(view, block.plane), _load_gate(view, block)
    row = 0
    while row < block.row_count:
        address, end, pixel = _start_row(view, block, row)
        row = make_opaque(row + 1)
        while address < end:
            value = activate(view, fma(load(address, view.encoding), scale, shift))
            store(pixel, block.tile.encoding, value * gate if view.has_gate else value)
            if block.prefetches:
                prefetch(address + PREFETCH_BYTES)
            address, pixel = address + block.pixel_stride, pixel + block.tile.pixel_stride


@define_traversal
def add_input(view: View, block: Block, sums: int) -> None:
    """tile += activation(values * scale + shift) * gate"""
    (scale, shift, _), gate, total = _load_norm(view, block.plane), _load_gate(view, block), splat(0)
    row = 0
    while row < block.row_count:
        address, end, pixel = _start_row(view, block, row)
        row = make_opaque(row + 1)
        while address < end:
            value = activate(view, fma(load(address, view.encoding), scale, shift))
            if block.tile.pixel_stride:
                accumulate(pixel, value * gate)
            else:
                total = total + value
            prefetch(address + PREFETCH_BYTES)
            address, pixel = address + block.pixel_stride, pixel + block.tile.pixel_stride
    accumulate(block.tile.origin, total * gate)


@jit_internal
def read_image(view: View, band: Band, tile: Tile) -> None:
    """tile = values. Each store also writes zeros to the following pixels."""
    first_row, end_row = get_valid_rows(band)
    for image in range(band.image_count):
        for row in range(first_row, end_row):
            source = view.values + get_row_offset(view, band, image, row)
            target = tile.origin + image * tile.image_stride + row * tile.row_stride
            if tile.pixel_stride == view.pixel_stride and tile.encoding != BF16:
                for start in range(0, band.width * view.channels, LANES):
                    store(
                        target + 4 * start,
                        tile.encoding,
                        load_prefix(source + 4 * start, band.width * view.channels - start),
                    )
            else:
                for x in range(band.width):
                    store(
                        target + x * tile.pixel_stride,
                        tile.encoding,
                        load_prefix(source + x * view.pixel_stride, view.channels),
                    )


@define_traversal
def write_output(view: View, block: Block, sums: int) -> None:
    """values = tile"""
    row = 0
    while row < block.row_count:
        address, end, pixel = _start_row(view, block, row)
        row = make_opaque(row + 1)
        while address < end:
            store(address, view.encoding, load(pixel, FP32))
            address, pixel = address + block.pixel_stride, pixel + block.tile.pixel_stride


@jit_internal
def accumulate_moments(view: View, band: Band, sums: int, is_first_band: bool) -> None:
    """sums += sum(values - pivot), sum((values - pivot) ** 2)

    The pivot is the thread's first pixel. It prevents cancellation when the mean is large.
    """
    (first_plane, end_plane), stride = get_planes(band, view.channels), LANES * get_item_size(view.encoding)
    for plane in range(first_plane, end_plane):
        address = view.values + plane * view.plane_stride + get_row_offset(view, band, 0, 0)
        if is_first_band:
            store(_locate_row(sums + view.sums, plane, PIVOT), FP32, load(address, view.encoding))
        pivot = load(_locate_row(sums + view.sums, plane, PIVOT), FP32)
        total = squares = splat(0)
        for _ in range(count_pixels(band) >> 2):  # four pixels at a time hide the latency of the additions
            first, second = load(address, view.encoding) - pivot, load(address + stride, view.encoding) - pivot
            third, fourth = (
                load(address + 2 * stride, view.encoding) - pivot,
                load(address + 3 * stride, view.encoding) - pivot,
            )
            total = total + ((first + second) + (third + fourth))
            squares = squares + fma(first, first, fma(second, second, fma(third, third, fourth * fourth)))
            address += 4 * stride
        for x in range(count_pixels(band) & 3):
            value = load(address + x * stride, view.encoding) - pivot
            total, squares = total + value, fma(value, value, squares)
        _add_sums(sums + view.sums, plane, (total, squares))


@define_traversal
def read_output_gradient(view: View, block: Block, sums: int) -> None:
    """tile = gradient + values * slope + offset, which completes the backward pass of each consumer's BN."""
    slope, offset = _load_row(view.moments, block.plane, SLOPE), _load_row(view.moments, block.plane, OFFSET)
    row = 0
    while row < block.row_count:
        address, end, pixel = _start_row(view, block, row)
        row = make_opaque(row + 1)
        while address < end:
            gradient = load(address + (view.gradient - view.values), view.encoding)
            store(pixel, block.tile.encoding, fma(load(address, view.encoding), slope, offset) + gradient)
            if block.prefetches:
                prefetch(address + PREFETCH_BYTES)
                prefetch(address + (view.gradient - view.values) + PREFETCH_BYTES)
            address, pixel = address + block.pixel_stride, pixel + block.tile.pixel_stride


@jit_inlined
def _backpropagate_block(view: View, block: Block, sums: int, reads_input: bool) -> None:
    """Backpropagate the tile through the gate, the activation and BN's scale, into `gradient` and `gate_gradient`.

    With g as the gradient of BN's output: sums += sum(g), sum(g * (values - mean))
    With `reads_input`, the tile then holds what `read_input` would write.
    """
    (scale, shift, mean), gate = _load_norm(view, block.plane), _load_gate(view, block)
    total = centred_total = gate_total = splat(0)
    row = 0
    while row < block.row_count:
        address, end, pixel = _start_row(view, block, row)
        row = make_opaque(row + 1)
        while address < end:
            value, gradient, target = (
                load(address, view.encoding),
                load(pixel, FP32),
                address + (view.gradient - view.values),
            )
            normalised = fma(value, scale, shift)
            activated = activate(view, normalised)
            if view.has_gate:
                gate_total, gradient, activated = gate_total + gradient * activated, gradient * gate, activated * gate
            if reads_input:
                store(pixel, FP32, activated)
            gradient = backpropagate(view, normalised, gradient)
            total, centred_total = total + gradient, centred_total + gradient * (value - mean)
            store(
                target,
                view.encoding,
                fma(gradient, scale, load(target, view.encoding)) if view.accumulates else gradient * scale,
            )
            if block.prefetches and not reads_input:
                prefetch(target + PREFETCH_BYTES)
            address, pixel = address + block.pixel_stride, pixel + block.tile.pixel_stride
    _add_sums(sums, block.plane, (total, centred_total))
    if view.has_gate:
        accumulate(view.gate_gradient + _get_gate_offset(view, block.image, block.plane), gate_total)


@define_traversal
def write_input_gradient(view: View, block: Block, sums: int) -> None:
    _backpropagate_block(view, block, sums, False)


@define_traversal
def exchange_gradient_for_input(view: View, block: Block, sums: int) -> None:
    """`write_input_gradient` and then `read_input` on the same tile, in one loop."""
    _backpropagate_block(view, block, sums, True)


@jit_internal
def clear_sums(step: Step, batch: Batch, thread: int) -> int:
    """Zero everything that `thread` accumulates in `step`, and return the address of its sums."""
    fill_zeros(get_buffer(batch, thread, SUMS), step.sums_bytes)
    first, end = get_range(batch.image_count, thread, batch.thread_count)
    view = load_view(step, batch, 0)
    for plane in range(count_vectors(view.channels) * batch.is_backward * view.has_gate):
        fill_zeros(view.gate_gradient + _get_gate_offset(view, first, plane), (end - first) * VECTOR_BYTES)
    return get_buffer(batch, thread, SUMS)
