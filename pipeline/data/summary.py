"""Statistics of prepared data, and the notes that the user sees about it."""

import math
from collections.abc import Callable, Iterable

import numpy as np
from PIL import Image

from pipeline.data.duplicates import ImageGroups
from pipeline.data.prepared import is_unbalanced
from pipeline.data.source import format_list_notes
from pipeline.storage.dataset import SPLITS

MIN_BRIGHTEST_LEVEL = 32
MODE_BY_CHANNEL_COUNT = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def compute_histogram(blocks: Iterable[bytes], channel_count: int) -> np.ndarray:
    """Return the count of each value in each channel, C x 256. Pillow counts faster than NumPy."""
    histogram = np.zeros((channel_count, 256), np.int64)
    for block in filter(None, blocks):
        image = Image.frombytes(MODE_BY_CHANNEL_COUNT[channel_count], (len(block) // channel_count, 1), block)
        histogram += np.reshape(image.histogram(), (-1, 256))
    return histogram


def compute_mean_and_std(histogram: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Integer sums give the same result on every machine."""
    sums = [[int(channel @ np.arange(256) ** power) for power in range(3)] for channel in histogram]
    mean = tuple(total / count for count, total, _ in sums)
    return mean, tuple(math.sqrt(count * squares - total**2) / count or 1.0 for count, total, squares in sums)


def describe_dark_images(histogram: np.ndarray) -> list[str]:
    brightest = np.flatnonzero(histogram.sum(axis=0))[-1]
    return [f"The brightest training pixel is only {brightest} of 255."] if brightest < MIN_BRIGHTEST_LEVEL else []


def describe_splits(given_splits: np.ndarray, splits: np.ndarray, origin: str) -> str:
    """Say which splits came from `origin`, and from which of them the others were drawn."""
    given = [SPLITS[code] for code in np.unique(given_splits)]
    if len(given) == 1:
        return "none given; all three drawn at random within each class"
    drawn = [
        f"{name} drawn at random from {SPLITS[given_splits[splits == code][0]]}"
        for code, name in enumerate(SPLITS)
        if name not in given
    ]
    return "; ".join([f"{', '.join(given[:-1])} and {given[-1]} from {origin}", *drawn])


def describe_class_counts(classes: list[str], class_counts: dict[str, list[int]]) -> list[str]:
    notes, train = [], class_counts["train"]
    if is_unbalanced(train):
        notes.append(
            f"The classes are unbalanced: {classes[np.argmax(train)]} has {max(train):,} training images "
            f"and {classes[np.argmin(train)]} has {min(train):,}."
        )
    for split in SPLITS[1:]:
        absent = [name for name, count in zip(classes, class_counts[split], strict=True) if not count]
        notes += format_list_notes({f"The {split} split has no image of": absent})
    return notes


def describe_duplicates(
    groups: ImageGroups, labels: np.ndarray, splits: np.ndarray, get_name: Callable[[int], str]
) -> list[str]:
    notes = []
    for ids, values, description in (
        (groups.similar, groups.identical, "Images with near-duplicates, such as resized or recompressed copies"),
        (groups.similar, splits, "Images with duplicates or near-duplicates in another split, which inflates scores"),
        (groups.similar, labels, "Images that appear with more than one label"),
    ):
        order = np.argsort(ids, kind="stable")
        conflicts = np.flatnonzero((np.diff(ids[order]) == 0) & (np.diff(values[order]) != 0))
        if len(conflicts):
            count = len(np.unique(ids[order[conflicts]]))
            first, second = sorted(map(get_name, order[conflicts[0] : conflicts[0] + 2]))
            notes.append(f"{description}: {count:,}, such as {first} and {second}.")
    if groups.ungrouped_count:
        notes.append(
            f"{groups.ungrouped_count:,} images form chains of similar images that span much of a class, as video "
            "frames do. They were split as separate images. If they show the same subjects, give your own splits."
        )
    return notes
