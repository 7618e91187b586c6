"""Conversion of a classifier to a file of one format, and the file's accuracy in its runtime."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.analysis.accuracy import compute_accuracy
from pipeline.data import PreparedDataset
from pipeline.export.calibration import calibrate_model
from pipeline.export.classifier import Classifier
from pipeline.export.fine_tuning import fine_tune_model
from pipeline.export.formats import ExportFormat, Predictor
from pipeline.models.resizing import resize_images
from pipeline.runtime.console import print_status

CALIBRATION_IMAGE_COUNT = 256
MAX_VALIDATION_IMAGES = 2000
MAX_ACCURACY_LOSS = 0.01
DEFAULT_FINE_TUNE_STEPS = 100
BATCH_SIZE = 32


class Conversion(NamedTuple):
    content: bytes
    fine_tune_steps: int = 0  # 0 unless the file has fine-tuned weights


def _load_images(classifier: Classifier, images: np.ndarray) -> Tensor:
    """Return prepared uint8 `images` at the network's resolution."""
    return resize_images(torch.tensor(images), classifier.metadata.architecture.image).contiguous()


def _iterate_batches(images: np.ndarray) -> Iterator[np.ndarray]:
    return (images[start : start + BATCH_SIZE] for start in range(0, len(images), BATCH_SIZE))


def predict_with_file(classifier: Classifier, predict_image: Predictor, images: np.ndarray) -> np.ndarray:
    """Return the probabilities of the file exported from `classifier`, for prepared `images`."""
    batches = (_load_images(classifier, batch).numpy() for batch in _iterate_batches(images))
    return np.concatenate([predict_image(image[None]) for batch in batches for image in batch])


@torch.no_grad()
def predict_with_module(classifier: Classifier, images: np.ndarray) -> np.ndarray:
    return np.concatenate([classifier(torch.tensor(batch)).numpy() for batch in _iterate_batches(images)])


def bound_accuracy_loss(expected: np.ndarray, actual: np.ndarray, labels: np.ndarray, unbalanced: bool) -> float:
    """Return the accuracy of the classes `expected` minus that of `actual`, plus one standard error."""
    loss = compute_accuracy(expected, labels, unbalanced) - compute_accuracy(actual, labels, unbalanced)
    return loss + math.sqrt(np.sum((expected == labels) != (actual == labels))) / len(labels)


def convert_classifier(
    classifier: Classifier, export_format: ExportFormat, data: PreparedDataset | None, fine_tune_steps: int | None
) -> Conversion:
    """An int8 format needs `data`. With `fine_tune_steps` None, it is fine-tuned only if it may lose over a point."""
    folded, metadata = export_format.fold_classifier(classifier), classifier.metadata
    if export_format.scheme is None:
        return Conversion(export_format.serialize_model(folded, metadata))
    assert data is not None
    train_images, random = data.split("train").images, np.random.default_rng(0)

    def sample_images(count: int) -> Tensor:
        rows = random.choice(len(train_images), min(count, len(train_images)), replace=False)
        return _load_images(classifier, train_images[rows])

    calibrated = calibrate_model(folded, export_format.scheme, sample_images(CALIBRATION_IMAGE_COUNT))
    conversion = Conversion(export_format.serialize_model(calibrated, metadata))
    if fine_tune_steps == 0:
        return conversion
    images, labels = (values[:MAX_VALIDATION_IMAGES] for values in data.split("validation"))
    expected = predict_with_module(classifier, images)
    actual = predict_with_file(classifier, export_format.load_predictor(conversion.content), images)
    loss = bound_accuracy_loss(expected.argmax(1), actual.argmax(1), labels, data.unbalanced)
    if fine_tune_steps is None and loss <= MAX_ACCURACY_LOSS:
        return conversion
    step_count = fine_tune_steps or DEFAULT_FINE_TUNE_STEPS
    print_status(f"Calibration loses up to {100 * loss:.1f} points on the validation images.")
    tuned = fine_tune_model(calibrated, folded, lambda: sample_images(BATCH_SIZE), step_count)
    content = export_format.serialize_model(tuned, metadata)
    # The error of the probabilities is a far less noisy measure than the accuracy of a few hundred images.
    tuned_actual = predict_with_file(classifier, export_format.load_predictor(content), images)
    if np.abs(tuned_actual - expected).mean() < np.abs(actual - expected).mean():
        return Conversion(content, step_count)
    print_status("Fine-tuning did not bring the probabilities closer to the module's, so the calibrated file is kept.")
    return conversion
