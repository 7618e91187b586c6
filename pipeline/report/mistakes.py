"""The errors of a network's first seed on the test images."""

import base64
import io
from collections import Counter
from typing import NamedTuple

import numpy as np
from PIL import Image

from pipeline.data import PreparedDataset
from pipeline.records.results import TrainedNetwork

MAX_MATRIX_CLASSES = 14
LISTED_PAIR_COUNT = 10
THUMBNAIL_SIDE = 128


class Confusion(NamedTuple):
    classes: list[str]
    counts: np.ndarray  # true x predicted; if classes are omitted, a last column sums their predictions
    pairs: list[tuple[str, str, int]]  # the most frequent errors: true class, predicted class, count


class Mistake(NamedTuple):
    image_index: int  # in the test split
    file_name: str | None  # None if the prepared data does not record it
    true_class: str
    predicted_class: str
    probability: float


def compute_confusion(network: TrainedNetwork, data: PreparedDataset) -> Confusion:
    """Of more than `MAX_MATRIX_CLASSES` classes, keep those in the most frequent errors."""
    names = data.classes
    cells = Counter(zip(data.split("test").labels.tolist(), network.predictions[0].tolist(), strict=True))
    errors = [(label, prediction, count) for (label, prediction), count in cells.most_common() if label != prediction]
    by_frequency = dict.fromkeys([*(label for error in errors for label in error[:2]), *range(len(names))])
    indices = {label: index for index, label in enumerate(sorted(list(by_frequency)[:MAX_MATRIX_CLASSES]))}
    counts = np.zeros((len(indices), len(indices) + (len(indices) < len(names))), int)
    for (label, prediction), count in cells.items():
        if label in indices:
            counts[indices[label], indices.get(prediction, -1)] += count
    pairs = [(names[label], names[prediction], count) for label, prediction, count in errors[:LISTED_PAIR_COUNT]]
    return Confusion([names[label] for label in indices], counts, pairs)


def list_mistakes(network: TrainedNetwork, data: PreparedDataset) -> list[Mistake]:
    """Return every wrong prediction, the most confident first."""
    names, labels, predictions = data.classes, data.split("test").labels, network.predictions[0]
    file_names = data.get_file_names("test")
    mistakes = (
        Mistake(
            index,
            file_names[index] if file_names else None,
            names[labels[index]],
            names[predictions[index]],
            float(network.confidence[index]),
        )
        for index in np.flatnonzero(predictions != labels).tolist()
    )
    return sorted(mistakes, key=lambda mistake: -mistake.probability)


def encode_thumbnail(pixels: np.ndarray) -> str:
    """Return a PNG data URI. Of 2 or 4 channels, the last is not shown."""
    image = Image.fromarray(np.asarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]))
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    file = io.BytesIO()
    image.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
