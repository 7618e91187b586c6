"""Reads .npz files in the Keras and MedMNIST layouts, a block at a time and without unpickling."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from pipeline.data.pixels import MAX_PIXELS
from pipeline.data.readers.labels import create_multi_label_error
from pipeline.data.readers.names import SPLIT_WORDS, assign_splits
from pipeline.data.source import (
    TRAIN,
    Source,
    check_image_count,
    describe_class_order,
    encode_labels,
    format_truncated_list,
    map_labels_to_names,
)
from pipeline.errors import InputError
from pipeline.settings.data import DataSettings
from pipeline.storage.dataset import BLOCK_BYTES

ARRAY_PAIRS = [
    *((f"x_{word}", f"y_{word}", split) for word, split in SPLIT_WORDS.items()),
    *((f"{word}_images", f"{word}_labels", split) for word, split in SPLIT_WORDS.items()),
    ("x", "y", TRAIN),
    ("images", "labels", TRAIN),
]
MAX_IN_MEMORY_BYTES = 1 << 32
TOLERANCE = 1e-3


@contextmanager
def _open_archive(path: Path) -> Iterator[ZipFile]:
    try:
        with ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except (BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(f"{path} is truncated, corrupt or not an .npz file ({error}). Save it again.") from error


@dataclass
class _Array:
    path: Path
    member: str

    def __post_init__(self) -> None:
        with self._open_member():
            if self.dtype.hasobject:
                raise InputError(f"{self} holds Python objects, which are never unpickled. Save numbers or text.")

    def __str__(self) -> str:
        return f"{self.member.removesuffix('.npy')} in {self.path.name}"

    @contextmanager
    def _open_member(self) -> Iterator[IO[bytes]]:
        with _open_archive(self.path) as archive, archive.open(self.member) as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            self.shape, self.is_fortran_order, self.dtype = read_header(file)
            yield file

    def read_all(self) -> np.ndarray:
        if math.prod(self.shape) * self.dtype.itemsize > MAX_IN_MEMORY_BYTES:
            raise InputError(f"{self} is over the limit of 4 GiB for labels and for images in Fortran order.")
        with self._open_member() as file:
            return np.frombuffer(file.read(), self.dtype).reshape(
                self.shape, order="F" if self.is_fortran_order else "C"
            )

    def iterate_blocks(self) -> Iterator[np.ndarray]:
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        step = max(1, BLOCK_BYTES // size)
        if self.is_fortran_order:
            yield from np.split(self.read_all(), range(step, self.shape[0], step))
            return
        with self._open_member() as file:
            for start in range(0, self.shape[0], step):
                count = min(step, self.shape[0] - start)
                yield np.frombuffer(file.read(count * size), self.dtype).reshape(count, *self.shape[1:])


def read_npz(path: Path, settings: DataSettings) -> Source:
    with _open_archive(path) as archive:
        members = {member.removesuffix(".npy").lower(): member for member in archive.namelist()}
    pairs = [pair for pair in ARRAY_PAIRS if pair[0] in members or pair[1] in members]
    if any(split == TRAIN for _, _, split in pairs[:1]) and "_" in pairs[0][0]:
        pairs = [pair for pair in pairs if "_" in pair[0]]  # Beside a split, `labels` or `x` is something else.
    if not pairs:
        raise InputError(
            f"{path} holds {format_truncated_list(list(members)) or 'nothing'}. Name the arrays x_train, y_train, "
            "x_test and y_test, or train_images, train_labels and so on."
        )
    split_by_name = assign_splits([x.removeprefix("x_") for x, _, _ in pairs], path, settings)
    pairs = [(x, y, split_by_name.get(x.removeprefix("x_"), TRAIN)) for x, y, _ in pairs]
    parts, labels, splits = [], [], []
    for x, y, split in pairs:
        if x not in members or y not in members:
            raise InputError(f"{path} needs both {x} and {y}, but has only one of them.")
        images = _Array(path, members[x])
        _find_channel_axis(images)
        check_image_count(images.shape[0], images)
        if images.shape[0]:
            parts.append(images)
            labels.append(_read_labels(_Array(path, members[y]), images))
            splits.append(np.full(images.shape[0], split, np.int8))
    if not parts:
        raise InputError(f"{path} holds no images.")

    values = np.concatenate(labels)
    has_names = "classes" in members and values.dtype.kind not in "US"
    names = _Array(path, members["classes"]).read_all().ravel().tolist() if has_names else []
    classes, codes = encode_labels(map_labels_to_names(values, names, path) if has_names else values.tolist(), path)
    starts = np.cumsum([0, *(part.shape[0] for part in parts)])
    get_scale_factors = cache(lambda: _choose_scale_factors(parts, settings))

    def get_name(index: int) -> str:
        part = np.searchsorted(starts, index, side="right") - 1
        return f"{parts[part].member.removesuffix('.npy')}[{index - starts[part]}]"

    def iterate_images() -> Iterator[np.ndarray]:
        for part, factor in zip(parts, get_scale_factors(), strict=True):
            for block in part.iterate_blocks():
                block = np.moveaxis(block, _find_channel_axis(part), 3) if block.ndim == 4 else block[..., None]
                yield from np.ascontiguousarray(_scale_block(block, factor))

    return Source(
        classes=classes,
        labels=codes,
        splits=np.concatenate(splits),
        iterate_images=iterate_images,
        get_name=get_name,
        label_origin=f"{format_truncated_list([y for _, y, _ in pairs])} in {path.name}",
        split_origin="the arrays' names",
        files=[str(path)],
        notes=describe_class_order(names, classes),
    )


def _find_channel_axis(images: _Array) -> int:
    """Check that the array holds images, and return the axis of their channels."""
    shape = images.shape if len(images.shape) != 3 else (*images.shape, 1)
    axes = [axis for counts in ((1, 3), (2, 4)) for axis in (3, 1) if len(shape) == 4 and shape[axis] in counts]
    if not axes or not all(shape[1:]) or images.dtype.kind not in "uifb":
        raise InputError(
            f"{images} has the shape {images.shape} and type {images.dtype}. Images are numbers in the shape "
            "N x H x W, N x H x W x C or N x C x H x W, with 1 to 4 channels."
        )
    if math.prod(shape[1:]) // shape[axes[0]] > MAX_PIXELS:
        raise InputError(f"{images} has images larger than the limit of {MAX_PIXELS:,} pixels. Downscale them.")
    return axes[0]


def _read_labels(array: _Array, images: _Array) -> np.ndarray:
    if array.shape[:1] != images.shape[:1] or len(array.shape) > 2 or array.dtype.kind not in "uifbUS":
        raise InputError(f"{array} has the shape {array.shape}, but {images.shape[0]:,} labels are needed.")
    labels = array.read_all().reshape(array.shape[0], -1)
    if labels.shape[1] != 1:
        if not (is_one_hot := np.isin(labels, (0, 1)).all(axis=1) & ((labels == 1).sum(axis=1) == 1)).all():
            row = np.argmin(is_one_hot)
            raise create_multi_label_error(f"Row {row} of {array}", labels[row].tolist())
        return labels.argmax(axis=1)
    if labels.dtype.kind == "f" and not (is_integer := np.isfinite(labels) & (labels == np.rint(labels))).all():
        raise InputError(f"{array} holds {labels[~is_integer][0]}. Labels are integers or text.")
    return labels[:, 0].astype(np.int64) if labels.dtype.kind in "fb" else labels[:, 0]


def _choose_scale_factors(parts: list[_Array], settings: DataSettings) -> list[float | None]:
    """Return what maps each array to 0..255, or None if it has more than 8 bits and its range is to be fitted.

    Arrays of one type share a factor, so that a dark split is not read differently.
    """
    factors: dict[np.dtype, float | None] = {np.dtype(np.uint8): 1}
    for dtype in {part.dtype for part in parts} - set(factors):
        arrays = [part for part in parts if part.dtype == dtype]
        ranges = np.array([(block.min(), block.max()) for part in arrays for block in part.iterate_blocks()], float)
        low, high = ranges.min(), ranges.max()
        if dtype.kind in "fb" and -TOLERANCE <= low <= high <= 1 + TOLERANCE:
            factors[dtype] = 255
        elif -TOLERANCE <= low <= high <= 255 + TOLERANCE and (dtype.kind != "f" or high >= 8):
            factors[dtype] = 1
        elif settings.value_range == "fitted" and (dtype.kind != "f" or 255 < high - low < math.inf):
            factors[dtype] = None
        elif dtype.kind in "ui" and 0 <= low <= high <= 65535:
            factors[dtype] = 1 / 256
        else:
            raise InputError(
                f"The pixels of {arrays[0]} range from {low:g} to {high:g}. Save them without normalisation: "
                "as 0 to 255, as floats from 0 to 1, or as 16-bit integers."
            )
    return [factors[part.dtype] for part in parts]


def _scale_block(block: np.ndarray, factor: float | None) -> np.ndarray:
    if factor is None or block.dtype == np.uint8:
        return block
    scaled = block.astype(np.float32) * factor
    return (np.floor(scaled) if factor < 1 else np.rint(scaled)).astype(np.uint8)
