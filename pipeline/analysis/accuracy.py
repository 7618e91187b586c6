"""Accuracy and recall."""

import numpy as np


def compute_recalls(predictions: np.ndarray, labels: np.ndarray, class_count: int = 0) -> np.ndarray:
    """Return the recall of each class index, or NaN for a class that is absent from `labels`."""
    with np.errstate(invalid="ignore"):
        return np.bincount(labels, predictions == labels, class_count) / np.bincount(labels, minlength=class_count)


def compute_accuracy(predictions: np.ndarray, labels: np.ndarray, balanced: bool = False) -> float:
    """If `balanced`, return the mean recall of the classes in `labels`."""
    return float(np.nanmean(compute_recalls(predictions, labels)) if balanced else np.mean(predictions == labels))
