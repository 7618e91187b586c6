"""What full and depthwise convolutions share: the zero-padded tiles of their inputs and of their output gradient."""

from pipeline.engines.cpu.arguments import INPUT, Batch, Step, get_buffer, load_view
from pipeline.engines.cpu.compilation import jit_inlined, jit_internal, jit_pasted
from pipeline.engines.cpu.elementwise import read_image, read_input, read_output_gradient
from pipeline.engines.cpu.tiles import NO_WINDOW, Band, Tile, clear_padding_rows, make_tile, resize_band


@jit_inlined
def get_padding(step: Step) -> tuple[int, int]:
    return step.dilation * (step.kernel_height >> 1), step.dilation * (step.kernel_width >> 1)


@jit_inlined
def get_input_band(step: Step, band: Band) -> Band:
    """Return the input rows that the windows of the output `band` read."""
    padding = get_padding(step)[0]
    row_count = (band.row_count - 1) * step.stride + 2 * padding + 1
    return resize_band(band, band.first_row * step.stride - padding, row_count, step.height, step.width)


@jit_inlined
def scale_band(step: Step, band: Band, width: int) -> Band:
    """Return the input rows whose gradient is computed together with the output `band`."""
    return resize_band(band, band.first_row * step.stride, band.row_count * step.stride, step.height, width)


@jit_inlined
def add_halo(band: Band, halo: int) -> Band:
    return resize_band(band, band.first_row - halo, band.row_count + 2 * halo, band.height, band.width)


@jit_internal
def make_input_tile(step: Step, batch: Batch, thread: int, band: Band, encoding: int) -> Tile:
    view, address = load_view(step, batch, step.input_count - 1), get_buffer(batch, thread, INPUT)
    return make_tile(address, get_input_band(step, band), get_padding(step)[1], view, step.channels, encoding)


@jit_pasted
def read_input_band(step: Step, batch: Batch, output_band: Band, tile: Tile) -> None:
    band = get_input_band(step, output_band)
    if step.band_rows < step.out_height:
        clear_padding_rows(band, tile, step.channels)
    for index in range(step.input_count):
        view = load_view(step, batch, index)
        if view.is_image:
            read_image(view, band, tile)
        else:
            read_input(view, band, tile, NO_WINDOW, 0)


@jit_inlined
def make_gradient_tile(
    step: Step, batch: Batch, address: int, band: Band, encoding: int, has_halo: bool
) -> tuple[Tile, int]:
    """Return the tile, and the additional rows above and below `band`, which only the input gradient needs."""
    padding, output = get_padding(step), load_view(step, batch, step.input_count)
    rows, columns = -(-padding[0] // step.stride) * has_halo, -(-padding[1] // step.stride) * has_halo
    return make_tile(address, add_halo(band, rows), columns, output, step.filters, encoding), rows


@jit_pasted
def read_gradient_band(step: Step, batch: Batch, band: Band, tile: Tile, halo: int) -> None:
    if halo and step.band_rows < step.out_height:
        clear_padding_rows(add_halo(band, halo), tile, step.filters)
    read_output_gradient(load_view(step, batch, step.input_count), add_halo(band, halo), tile, NO_WINDOW, 0)
