"""Decodes a source on all cores into one scratch file, holding only a few chunks in memory."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from pipeline.data.duplicates import FINGERPRINT, compute_fingerprints
from pipeline.data.fast_decode import decode_simple_file
from pipeline.data.fitting import PixelStatistics, Preprocessing, compute_pixel_statistics, fit_preprocessing
from pipeline.data.pixels import UnreadableImageError, convert_image, decode_image
from pipeline.data.source import Source, SourceImage
from pipeline.data.workers import count_cores, start_workers
from pipeline.settings.data import DataSettings
from pipeline.storage.dataset import get_image_shape

ProgressCallback = Callable[[int, int], None]
CHUNK_IMAGES = 256
CHUNK_BYTES = 1 << 22
SAMPLE_IMAGES = 5
MIN_FILES_FOR_PROCESSES = 4000
NOMINAL_RANGES = {"integer_range": (0, 65535), "float_range": (0, 1)}


@dataclass
class DecodedImages:
    preprocessing: Preprocessing
    fingerprints: np.ndarray
    shapes: np.ndarray
    """Each image's original height, width and channel count. An unreadable image has zeros."""
    statistics: dict[int, PixelStatistics]
    errors: dict[int, str]

    @property
    def is_readable(self) -> np.ndarray:
        return self.shapes[:, 2] > 0

    def fit_preprocessing(self, is_training: np.ndarray, settings: DataSettings) -> Preprocessing:
        shapes = self.shapes[self.is_readable] if self.is_readable.any() else np.ones((1, 3), int)
        return fit_preprocessing(
            shapes, len(is_training), [item for index, item in self.statistics.items() if is_training[index]], settings
        )


@dataclass
class SourceDecoder:
    """Writes each image of `source` as one row of the file `scratch_path`."""

    source: Source
    settings: DataSettings
    scratch_path: Path
    progress: ProgressCallback | None

    def decode(self, is_training: np.ndarray, previous: DecodedImages | None = None) -> DecodedImages:
        """Decode with the preprocessing that fits the images in the mask `is_training`, unless `previous` did."""
        # Opening a small file is most of the cost of decoding it. So the preprocessing is estimated from a few
        # images, and the source is decoded again only if the remaining images change it.
        decoded = previous or self._decode_all(self._estimate_preprocessing())
        preprocessing = decoded.fit_preprocessing(is_training, self.settings)
        return decoded if preprocessing == decoded.preprocessing else self._decode_all(preprocessing)

    def _estimate_preprocessing(self) -> Preprocessing:
        sample = list(islice(self.source.iterate_images(), SAMPLE_IMAGES))
        initial = fit_preprocessing(np.ones((1, 3), int), 1, [], self.settings)
        decoded = _decode_images(sample, initial, self.settings)[1]
        return decoded.fit_preprocessing(np.ones(len(self.source.labels), bool), self.settings)

    def _decode_all(self, preprocessing: Preprocessing) -> DecodedImages:
        total, core_count = len(self.source.labels), count_cores()
        row_bytes = math.prod(get_image_shape(preprocessing))
        chunk_size = min(CHUNK_IMAGES, CHUNK_BYTES // row_bytes, total // (8 * core_count))
        chunks = _iterate_chunks(self.source.iterate_images(), chunk_size)
        has_many_files = total >= MIN_FILES_FOR_PROCESSES and isinstance(
            next(self.source.iterate_images()), str | bytes
        )
        result = DecodedImages(preprocessing, np.zeros(total, FINGERPRINT), np.zeros((total, 3), np.int32), {}, {})
        self.scratch_path.write_bytes(b"")
        with start_workers(core_count, has_many_files) as pool:
            futures = (
                pool.submit(_write_chunk, chunk, preprocessing, self.settings, self.scratch_path, start * row_bytes)
                for start, chunk in chunks
            )
            pending, start = deque(islice(futures, 3 * core_count)), 0
            while pending:
                part = pending.popleft().result()
                pending.extend(islice(futures, 1))
                stop = start + len(part.shapes)
                result.fingerprints[start:stop], result.shapes[start:stop] = part.fingerprints, part.shapes
                result.statistics |= {start + index: item for index, item in part.statistics.items()}
                result.errors |= {start + index: error for index, error in part.errors.items()}
                start = stop
                if self.progress:
                    self.progress(stop, total)
        return result


def _iterate_chunks(images: Iterable[SourceImage], max_count: int) -> Iterator[tuple[int, list[SourceImage]]]:
    """Yield each chunk with the index of its first image."""
    chunk: list[SourceImage] = []
    start = byte_count = 0
    for image in images:
        chunk.append(image)
        byte_count += image.nbytes if isinstance(image, np.ndarray) else len(image)
        if len(chunk) >= max_count or byte_count >= CHUNK_BYTES:
            yield start, chunk
            start, chunk, byte_count = start + len(chunk), [], 0
    if chunk:
        yield start, chunk


def _write_chunk(
    images: list[SourceImage], preprocessing: Preprocessing, settings: DataSettings, path: Path, offset: int
) -> DecodedImages:
    """A worker writes its own rows, which costs less than sending them to the parent."""
    pixels, decoded = _decode_images(images, preprocessing, settings)
    with path.open("rb+") as file:
        file.seek(offset)
        file.write(pixels)
    return decoded


def _decode_images(
    images: list[SourceImage], preprocessing: Preprocessing, settings: DataSettings
) -> tuple[bytes, DecodedImages]:
    output_shape = get_image_shape(preprocessing)
    if settings.value_range == "fitted":  # Until a range is fitted, values outside the nominal one are not errors.
        preprocessing = preprocessing | {key: preprocessing[key] or limits for key, limits in NOMINAL_RANGES.items()}
    rows, shapes, statistics, errors = [], [], {}, {}
    for index, source in enumerate(images):
        try:
            pixels, shape, summary = _decode_row(source, preprocessing, settings.array_alpha)
            if summary:
                statistics[index] = summary
        except UnreadableImageError as error:
            pixels, shape, errors[index] = bytes(math.prod(output_shape)), (0, 0, 0), str(error)
        rows.append(pixels)
        shapes.append(shape)
    block = b"".join(rows)
    fingerprints = compute_fingerprints(np.frombuffer(block, np.uint8).reshape(-1, *output_shape))
    return block, DecodedImages(preprocessing, fingerprints, np.array(shapes, np.int32), statistics, errors)


def _decode_row(
    source: SourceImage, preprocessing: Preprocessing, array_alpha: bool
) -> tuple[bytes, tuple[int, int, int], PixelStatistics | None]:
    """Return the stored pixels of `source`, its original shape without alpha, and its statistics."""
    if isinstance(source, np.ndarray):
        if source.dtype == np.uint8 and source.shape == (shape := get_image_shape(preprocessing)):
            return source.tobytes(), shape, None
        image = decode_image(source)
    else:
        image = decode_simple_file(source) or decode_image(source)
    height, width, bands = (
        image.shape if isinstance(image, np.ndarray) else (image.height, image.width, len(image.mode))
    )
    has_alpha = bands in (2, 4) and (array_alpha or not isinstance(source, np.ndarray))
    pixels = convert_image(image, preprocessing)
    return pixels, (height, width, bands - has_alpha), compute_pixel_statistics(image, has_alpha, preprocessing)
