"""Finds near-duplicates, such as one picture recompressed or resized, in near-linear time.

Candidate pairs come from locality-sensitive hashing (SimHash) of small thumbnails: the images are sorted by each of
several hashes, and compared with their next few neighbours. Each pair is then verified on larger thumbnails. Thumbnails
and hashes use only integer sums that float32 holds exactly, so they do not depend on the BLAS library.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.data.source import TEST

HASH_GRID, DETAIL_GRID, COLOUR_GRID = 8, 16, 4
SIGNATURE_BITS = 256
NEIGHBOUR_COUNT = 4
MAX_HAMMING_DISTANCE = 28
MAX_DETAIL_ERROR, MAX_SMOOTHED_ERROR, MAX_COLOUR_ERROR = 0.3, 0.09, 0.25
"""Limits on the RMS difference of a pair, as fractions of its contrast."""
MIN_REFERENCE_IMAGES, MAX_REFERENCE_IMAGES = 4, 64
MAX_GROUP_SIZE, MAX_GROUP_FRACTION = 32, 0.25
BATCH_SIZE = 512
LUMA_WEIGHTS = np.array([77, 150, 29], np.float32)
FINGERPRINT = np.dtype([("hash", "S16"), ("thumbnail", np.uint8, HASH_GRID**2)])

ImageReader = Callable[[np.ndarray], np.ndarray]
"""Maps indices to uint8 images, N x H x W x C."""


class ImageGroups(NamedTuple):
    """Each image's group id. Ids depend on the pixels only, not on the order of the images."""

    identical: np.ndarray
    similar: np.ndarray
    """The largest `identical` id among an image's near-duplicates."""
    ungrouped_count: int
    """The number of images that were similar to too much of their class to be copies of one picture."""


def compute_fingerprints(images: np.ndarray) -> np.ndarray:
    fingerprints = np.empty(len(images), FINGERPRINT)
    fingerprints["hash"] = [hashlib.sha256(image).digest()[:16] for image in images]
    fingerprints["thumbnail"] = _convert_to_luma(_downsample(images, HASH_GRID))
    return fingerprints


def group_images(fingerprints: np.ndarray, labels: np.ndarray, read_images: ImageReader) -> ImageGroups:
    _, rows, identical = np.unique(fingerprints["hash"], return_index=True, return_inverse=True)
    pairs = _find_candidate_pairs(fingerprints["thumbnail"][rows])
    pairs = _verify_pairs(pairs, labels[rows], lambda indices: read_images(rows[indices]))
    components = _label_components(pairs, len(rows))

    # Similarity is not transitive: a chain of similar images can link a large part of a class.
    class_sizes = np.bincount(labels[rows])[labels[rows]]
    cells = components * (labels.max() + 1) + labels[rows]
    _, inverse, sizes = np.unique(cells, return_inverse=True, return_counts=True)
    is_oversized = np.isin(
        components, components[sizes[inverse] > np.maximum(MAX_GROUP_SIZE, MAX_GROUP_FRACTION * class_sizes)]
    )
    components[is_oversized] = np.flatnonzero(is_oversized)
    return ImageGroups(identical, components[identical], int(is_oversized[identical].sum()))


def group_stored_images(splits: Sequence[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """Return the near-duplicate group of each image in the concatenation of `splits`."""
    starts = np.cumsum([0, *map(len, splits)])

    def read_images(indices: np.ndarray) -> np.ndarray:
        parts = np.searchsorted(starts, indices, side="right") - 1
        return np.stack([splits[part][index - starts[part]] for part, index in zip(parts, indices, strict=True)])

    fingerprints = [compute_fingerprints(batch) for images in splits for batch in _iterate_batches(images)]
    return group_images(np.concatenate(fingerprints), labels, read_images).similar


def count_leaked_test_images(groups: np.ndarray, splits: np.ndarray) -> int:
    return int(np.isin(groups[splits == TEST], groups[splits != TEST]).sum())


def _iterate_batches(values: np.ndarray, size: int = BATCH_SIZE) -> Iterator[np.ndarray]:
    return (values[start : start + size] for start in range(0, len(values), size))


def _build_pooling_matrix(side: int, grid: int) -> np.ndarray:
    """Return the overlap of each of `grid` cells with each of `side` pixels. Each row sums to `side`."""
    cells, pixels = np.arange(grid)[:, None] * side, np.arange(side) * grid
    return (np.minimum(cells + side, pixels + grid) - np.maximum(cells, pixels)).clip(0).astype(np.float32)


def _downsample(images: np.ndarray, grid: int) -> np.ndarray:
    """Return the rounded cell means of `images` as float32, N x grid² x C."""
    count, height, width, channels = images.shape
    rows = np.rint(_build_pooling_matrix(height, grid) @ images.reshape(count, height, -1).astype(np.float32) / height)
    columns = np.kron(_build_pooling_matrix(width, grid).T, np.eye(channels, dtype=np.float32))
    return np.rint(rows.reshape(count * grid, -1) @ columns / width).reshape(count, -1, channels)


def _convert_to_luma(cells: np.ndarray) -> np.ndarray:
    channels = cells.shape[2]
    weights = LUMA_WEIGHTS if channels == 3 else np.ones(channels, np.float32)
    return np.rint(cells.reshape(-1, channels) @ weights / weights.sum()).reshape(len(cells), -1)


def _find_candidate_pairs(thumbnails: np.ndarray) -> np.ndarray:
    """Return the index pairs, P x 2, whose SimHash signatures are close."""
    count, cell_count = thumbnails.shape
    # RandomState, unlike Generator, gives the same numbers in every NumPy release. Each plane sums to 0.
    ranks = np.random.RandomState(0).rand(cell_count, SIGNATURE_BITS).argsort(0)
    planes = np.where(ranks < cell_count // 2, 1, -1).astype(np.float32)
    centre = (thumbnails.sum(0, np.int64) // count).astype(np.float32)
    bits = (np.packbits((batch - centre) @ planes > 0, axis=1) for batch in _iterate_batches(thumbnails))
    signatures = np.concatenate(list(bits))
    words = np.ascontiguousarray(signatures.view(np.uint64).T)
    keys = []
    for shift in (0, 2):
        for sort_hash in np.roll(signatures, shift, axis=1).view(">u4").T:
            order = np.sort(sort_hash.astype(np.int64) << 31 | np.arange(count)) & (2**31 - 1)
            ordered = words.take(order, axis=1)
            for offset in range(1, NEIGHBOUR_COUNT + 1):
                distances = np.bitwise_count(ordered[:, offset:] ^ ordered[:, :-offset]).sum(0, np.uint16)
                close = np.flatnonzero(distances <= MAX_HAMMING_DISTANCE)
                first, second = order[close], order[close + offset]
                keys.append(np.minimum(first, second) * count + np.maximum(first, second))
    return np.stack(np.divmod(np.unique(np.concatenate(keys)), count), axis=1)


def _verify_pairs(pairs: np.ndarray, labels: np.ndarray, read_images: ImageReader) -> np.ndarray:
    """Return the `pairs` whose differences are small relative to their contrast.

    An image's contrast is its standard deviation or, if smaller, its RMS distance from its class's mean image.
    So images that share a template, such as parts under one inspection camera, must also agree in what varies.
    """
    if not len(pairs):
        return pairs
    indices, local_pairs = np.unique(pairs, return_inverse=True)
    luma, colour = _read_thumbnails(indices, read_images)
    contrast = np.empty(len(indices))
    for label in np.unique(labels[indices]):
        references = np.flatnonzero(labels == label)
        if len(references) < MIN_REFERENCE_IMAGES:
            references = np.arange(len(labels))
        mean_image = _read_thumbnails(references[:MAX_REFERENCE_IMAGES], read_images)[0].mean(0)
        for batch in _iterate_batches(np.flatnonzero(labels[indices] == label)):
            contrast[batch] = np.minimum(luma[batch].std((1, 2)), _compute_rms(luma[batch] - mean_image))

    matches = []
    for batch in _iterate_batches(local_pairs):
        scale = contrast[batch].max(1)
        is_match = _compute_rms(np.diff(colour[batch].astype(float), axis=1)) < MAX_COLOUR_ERROR * scale
        first, second = luma[batch[is_match].T].astype(float)
        is_match[is_match] = _compute_luma_error(first, second) < scale[is_match]
        matches.append(is_match)
    return pairs[np.concatenate(matches)]


def _read_thumbnails(indices: np.ndarray, read_images: ImageReader) -> tuple[np.ndarray, np.ndarray]:
    """Return a luma thumbnail and a smaller colour thumbnail of each image, both N x rows x columns."""
    luma, colour = [], []
    for batch in _iterate_batches(indices, MAX_REFERENCE_IMAGES):
        cells, shape = _downsample(read_images(batch), DETAIL_GRID), (len(batch), DETAIL_GRID, DETAIL_GRID)
        luma.append(_convert_to_luma(cells).reshape(shape).astype(np.uint8))
        colour.append(_downsample(cells.reshape(*shape, -1), COLOUR_GRID).astype(np.uint8))
    return np.concatenate(luma), np.concatenate(colour)


def _compute_luma_error(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the smallest contrast at which each pair of thumbnails matches.

    Resizing blurs an image, which to first order adds a multiple of its Laplacian. The best-fitting multiple is
    removed from the difference, and the residual is measured before and after low-pass filtering.
    """
    fields = np.stack([first - second, _compute_laplacian(first + second)])
    errors = []
    for smoothing_steps, limit in ((0, MAX_DETAIL_ERROR), (3, MAX_SMOOTHED_ERROR)):
        for _ in range(smoothing_steps):
            fields = fields + _compute_laplacian(fields) / 8
        difference, laplacian = fields
        blur = (difference * laplacian).sum((1, 2)) / ((laplacian**2).sum((1, 2)) + 1)
        errors.append(_compute_rms(difference - blur[:, None, None] * laplacian) / limit)
    return np.maximum(*errors)


def _compute_laplacian(images: np.ndarray) -> np.ndarray:
    """Return the 5-point Laplacian over the last two axes, with replicated edges."""
    gradient = np.diff(np.eye(DETAIL_GRID), axis=0)
    operator = -gradient.T @ gradient
    return operator @ images + images @ operator


def _compute_rms(differences: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(differences).mean(tuple(range(1, differences.ndim))))


def _label_components(pairs: np.ndarray, count: int) -> np.ndarray:
    """Return the largest index in each node's connected component. Importing SciPy for this takes longer."""
    components = np.arange(count)
    while len(pairs := pairs[components[pairs[:, 0]] != components[pairs[:, 1]]]):
        roots = components[pairs]
        np.maximum.at(components, roots.min(1), roots.max(1))
        while not np.array_equal(components, parents := components[components]):
            components = parents
    return components
