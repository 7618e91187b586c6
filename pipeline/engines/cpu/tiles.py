"""A thread's cache-sized tiles, and the traversal that moves a band between a tile and a feature map.

A feature map is one plane for each vector of channels, and a plane is [image, row, column, lane]. So is a tile, unless
it is interleaved: [image, row, column, channel].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from pipeline.engines.cpu.arguments import Step, View
from pipeline.engines.cpu.compilation import jit_inlined, jit_internal
from pipeline.engines.cpu.simd import (
    CACHE_LINE,
    LANES,
    align_to_cache_line,
    count_vectors,
    count_words,
    fill_zeros,
    get_item_size,
)

NO_WINDOW = (1, 1)
ALL_PLANES = -1
ALIASED_STRIDE = 4 * CACHE_LINE  # a multiple of it maps consecutive pixels to few cache sets


class Band(NamedTuple):
    """The same rows of consecutive images. Rows outside the feature map's `height` are padding."""

    plane: int  # or ALL_PLANES
    first_image: int
    image_count: int
    first_row: int
    row_count: int
    height: int
    width: int


class Tile(NamedTuple):
    """The address of a band's first pixel, and strides in bytes."""

    origin: int
    image_stride: int
    row_stride: int
    pixel_stride: int
    plane_stride: int
    encoding: int


class Block(NamedTuple):
    """A rectangle of pixels in one plane."""

    plane: int
    image: int
    row_count: int
    width: int
    offset: int  # this and the next two are in the feature map
    row_stride: int
    pixel_stride: int
    tile: Tile  # whose strides are 0 if the pixels are one pooling window
    prefetches: bool  # a convolution, which reads all planes, prefetches in its matrix multiplication instead


@jit_inlined
def get_output_band(step: Step, plane: int, image: int, end_image: int, row: int) -> Band:
    image_count, row_count = min(step.band_images, end_image - image), min(step.band_rows, step.out_height - row)
    return Band(plane, image, image_count, row, row_count, step.out_height, step.out_width)


@jit_inlined
def resize_band(band: Band, first_row: int, row_count: int, height: int, width: int) -> Band:
    return Band(band.plane, band.first_image, band.image_count, first_row, row_count, height, width)


@jit_inlined
def get_planes(band: Band, channels: int) -> tuple[int, int]:
    """Return the band's first plane, and the one after its last."""
    return max(0, band.plane), count_vectors(channels) if band.plane == ALL_PLANES else band.plane + 1


@jit_inlined
def get_row_offset(view: View, band: Band, image: int, row: int) -> int:
    """Return the offset in a plane, for an `image` and a `row` that are relative to the band."""
    return ((band.first_image + image) * band.height + band.first_row + row) * band.width * view.pixel_stride


@jit_inlined
def locate_band(view: View, band: Band, plane: int) -> Tile:
    """Return the band's values in the feature map itself, from `plane` on."""
    origin, row_stride = (
        view.values + plane * view.plane_stride + get_row_offset(view, band, 0, 0),
        band.width * view.pixel_stride,
    )
    return Tile(origin, band.height * row_stride, row_stride, view.pixel_stride, view.plane_stride, view.encoding)


@jit_inlined
def get_valid_rows(band: Band) -> tuple[int, int]:
    """Return the range of the band's rows that are not padding."""
    return max(0, -band.first_row), min(band.row_count, band.height - band.first_row)


@jit_inlined
def count_pixels(band: Band) -> int:
    return band.image_count * band.row_count * band.width


@jit_internal
def make_tile(address: int, band: Band, padding: int, view: View, channels: int, encoding: int) -> Tile:
    """Lay out a tile for `band`, with `padding` zero pixels between rows. `view` is its last input.

    Concatenated inputs have no gaps between them, so the last one's padding may need an additional vector.
    """
    plane_count, vector_bytes = get_planes(band, channels)[1] - max(0, band.plane), LANES * get_item_size(encoding)
    pixel_count = band.image_count * band.row_count * (band.width + padding) + padding
    pixel_stride, plane_stride = vector_bytes, align_to_cache_line(pixel_count * vector_bytes) | CACHE_LINE
    size = plane_count * plane_stride
    if view.is_interleaved:
        pixel_stride = 4 * count_words(channels, encoding) if view.is_image else (plane_count + 1) * vector_bytes
        pixel_stride += CACHE_LINE * (pixel_stride % ALIASED_STRIDE == 0)
        plane_stride, size = vector_bytes, pixel_count * pixel_stride
    row_stride = (band.width + padding) * pixel_stride
    if padding or band.first_row or view.is_interleaved:
        fill_zeros(address, size)
    origin = address + padding * pixel_stride
    return Tile(origin, band.row_count * row_stride, row_stride, pixel_stride, plane_stride, encoding)


@jit_inlined
def with_encoding(tile: Tile, encoding: int) -> Tile:
    return Tile(tile.origin, tile.image_stride, tile.row_stride, tile.pixel_stride, tile.plane_stride, encoding)


@jit_inlined
def get_channel_offset(tile: Tile, channel: int) -> int:
    return channel // LANES * tile.plane_stride + channel % LANES * get_item_size(tile.encoding)


@jit_internal
def clear_rows(band: Band, tile: Tile, channels: int, first_row: int, end_row: int) -> None:
    """Zero a range of rows in each plane. The row indices continue from one image to the next."""
    first_plane, end_plane = get_planes(band, channels)
    for plane in range(end_plane - first_plane if tile.plane_stride >= tile.pixel_stride else 1):
        start = tile.origin + plane * tile.plane_stride + first_row * tile.row_stride
        fill_zeros(start, (end_row - first_row) * tile.row_stride)


@jit_inlined
def clear_padding_rows(band: Band, tile: Tile, channels: int) -> None:
    """Zero the rows of a one-image `band` that are outside the feature map, because another band has used them."""
    first, end = get_valid_rows(band)
    if end - first < band.row_count:
        clear_rows(band, tile, channels, 0, first)
        clear_rows(band, tile, channels, end, band.row_count)


def define_traversal(process_block: Callable[[View, Block, int], None]) -> Any:
    """Return a function that calls `process_block` for blocks that cover a band, and are as large as possible."""
    process = jit_inlined(process_block)

    def traverse(view: View, band: Band, tile: Tile, window: tuple[int, int], sums: int) -> None:
        """Each `window` of the feature map corresponds to one pixel of the tile."""
        (first_row, end_row), (first_plane, end_plane) = get_valid_rows(band), get_planes(band, view.channels)
        image_count, row_count, width = band.image_count, end_row - first_row, band.width
        row_stride, pixel_stride, (window_height, window_width) = tile.row_stride, tile.pixel_stride, window
        if window_height >= band.height and window_width >= width and row_count * width > 1:
            row_stride, pixel_stride, window_height, window_width = 0, 0, 1, 1
        if window_height * window_width == 1 and row_stride == width * pixel_stride:
            row_count, width = 1, row_count * width
            if tile.image_stride == width * pixel_stride and width == band.height * band.width and not view.has_gate:
                image_count, width = 1, image_count * width
        strides = window_height * band.width * view.pixel_stride, window_width * view.pixel_stride
        for plane in range(first_plane, end_plane):
            channel_offset = get_channel_offset(tile, view.first_channel) + (plane - first_plane) * tile.plane_stride
            for image in range(image_count):
                origin = tile.origin + image * tile.image_stride + first_row * row_stride + channel_offset
                block_tile = Tile(origin, 0, row_stride, pixel_stride, 0, tile.encoding)
                for y in range(window_height):
                    for x in range(window_width):
                        offset = (
                            plane * view.plane_stride
                            + get_row_offset(view, band, image, first_row + y)
                            + x * view.pixel_stride
                        )
                        shape = row_count, width
                        if window_height * window_width > 1:
                            shape = -((y - row_count) // window_height), -((x - width) // window_width)
                        block = Block(
                            plane,
                            band.first_image + image,
                            shape[0],
                            shape[1],
                            offset,
                            strides[0],
                            strides[1],
                            block_tile,
                            band.plane != ALL_PLANES,
                        )
                        process(view, block, sums + view.sums)

    traverse.__qualname__ = traverse.__name__ = process_block.__name__
    return jit_internal(traverse)
