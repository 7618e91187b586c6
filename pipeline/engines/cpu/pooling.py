"""Average pooling over non-overlapping windows, and addition. Windows at an odd edge are smaller."""

from pipeline.engines.cpu.arguments import RESULT, Batch, Step, get_buffer, load_view
from pipeline.engines.cpu.compilation import jit_internal, jit_pasted
from pipeline.engines.cpu.elementwise import (
    accumulate_moments,
    add_input,
    read_output_gradient,
    write_input_gradient,
    write_output,
)
from pipeline.engines.cpu.simd import FP32, count_vectors, load, splat, store
from pipeline.engines.cpu.tiles import (
    ALL_PLANES,
    NO_WINDOW,
    Band,
    Tile,
    clear_rows,
    get_output_band,
    make_tile,
    resize_band,
)


@jit_internal
def _divide_by_area(step: Step, band: Band, tile: Tile) -> None:
    for index in range(band.image_count):
        for row in range(band.row_count):
            height = min(step.kernel_height, step.height - (band.first_row + row) * step.kernel_height)
            for x in range(band.width):
                weight = splat(1 / (height * min(step.kernel_width, step.width - x * step.kernel_width)))
                pixel = tile.origin + index * tile.image_stride + row * tile.row_stride + x * tile.pixel_stride
                for vector in range(count_vectors(step.channels)):
                    address = pixel + vector * tile.plane_stride
                    store(address, FP32, load(address, FP32) * weight)


@jit_pasted
def run_pooling(step: Step, batch: Batch, thread: int, first: int, end: int, sums: int) -> None:
    window = step.kernel_height, step.kernel_width
    last_input, output = load_view(step, batch, step.input_count - 1), load_view(step, batch, step.input_count)
    band = get_output_band(step, ALL_PLANES, first, end, 0)
    tile = make_tile(get_buffer(batch, thread, RESULT), band, 0, last_input, step.channels, FP32)
    for image in range(first, end, step.band_images):
        for row in range(0, step.out_height, step.band_rows):
            band = get_output_band(step, ALL_PLANES, image, end, row)
            source = resize_band(band, row * window[0], band.row_count * window[0], step.height, step.width)
            if batch.is_backward:
                read_output_gradient(output, band, tile, NO_WINDOW, sums)
            else:
                clear_rows(band, tile, step.channels, 0, band.image_count * band.row_count)
                for index in range(step.input_count):
                    add_input(load_view(step, batch, index), source, tile, window, sums)
            if window[0] * window[1] > 1:
                _divide_by_area(step, band, tile)
            if batch.is_backward:
                for index in range(step.input_count):
                    write_input_gradient(load_view(step, batch, index), source, tile, window, sums)
            else:
                write_output(output, band, tile, NO_WINDOW, sums)
                if step.needs_moments and batch.uses_batch_statistics:
                    accumulate_moments(output, band, sums, image == first and row == 0)
