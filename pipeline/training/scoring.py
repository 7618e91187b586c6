"""Evaluation on held-out images."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pipeline.analysis.accuracy import compute_accuracy
from pipeline.architecture import Architecture, Shape
from pipeline.engines.base import Images, SharedImages
from pipeline.engines.prefix_cache import PrefixCache
from pipeline.engines.selection import is_out_of_memory
from pipeline.models.parameters import build_module
from pipeline.models.resizing import resize_images
from pipeline.records.evaluation import EvaluationResult, Failure
from pipeline.runtime.signals import allow_cancellation
from pipeline.training.batches import BatchLoader
from pipeline.training.trainer import Trainer

SCORING_BATCH_SIZE = 128
MAX_MODULE_PIXELS = 2**20  # in a batch of the stock module, which is slower once its feature maps leave the CPU cache
_PREFIX_CACHES: WeakKeyDictionary[BatchLoader, PrefixCache] = WeakKeyDictionary()


def iterate_shared_batches(batches: BatchLoader, split: str, rows: Tensor, size: Shape) -> Iterator[SharedImages]:
    """Like `batches.iterate_batches`, for scoring networks whose first layers may have the same weights."""
    cache = _PREFIX_CACHES.setdefault(batches, PrefixCache())

    def load_batch(batch_rows: Tensor) -> Tensor:
        return next(batches.iterate_batches(split, batch_rows, SCORING_BATCH_SIZE, size))

    for batch_rows in rows.split(SCORING_BATCH_SIZE):
        key = f"{split} {batch_rows.tolist()}"
        yield SharedImages(key, (len(batch_rows), *size), partial(load_batch, batch_rows), cache)


@allow_cancellation()
@torch.no_grad()
def predict_validation_split(
    trainer: Trainer,
    architecture: Architecture,
    weights: Tensor,
    statistics: Tensor,
    *,
    calibrate: bool = False,
    max_images: int | None = None,
    seed: int = 0,
) -> tuple[Tensor, Tensor] | Failure:
    """Return the logits and the labels. `calibrate` first overwrites `statistics` with those of a training batch."""
    batches = trainer.batches
    rows = batches.sample_rows("validation", max_images, seed)
    try:
        engine = trainer.get_engine(architecture)
        inputs: Iterator[Images] = batches.iterate_batches("validation", rows, SCORING_BATCH_SIZE, architecture.image)
        if calibrate:  # the weights are a bank's, so other children share them
            calibration_rows = batches.sample_rows("train", SCORING_BATCH_SIZE, seed)
            (calibration_images,) = iterate_shared_batches(batches, "train", calibration_rows, architecture.image)
            engine.extract_features(weights, statistics, calibration_images, calibrate=True)
            inputs = iterate_shared_batches(batches, "validation", rows, architecture.image)
        logits = torch.cat([engine.predict(weights, statistics, images) for images in inputs])
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return Failure.OUT_OF_MEMORY
    return (logits, batches.labels["validation"][rows]) if logits.isfinite().all() else Failure.NOT_FINITE


def score_predictions(trainer: Trainer, predictions: tuple[Tensor, Tensor] | Failure) -> EvaluationResult:
    """Return the accuracy for a result of `predict_validation_split`."""
    if isinstance(predictions, Failure):
        return EvaluationResult(failure=predictions)
    logits, labels = predictions
    classes = logits.argmax(1).cpu().numpy()
    return EvaluationResult(compute_accuracy(classes, labels.cpu().numpy(), trainer.batches.unbalanced))


def score_network(
    trainer: Trainer, architecture: Architecture, weights: Tensor, statistics: Tensor, **options: Any
) -> EvaluationResult:
    """Return the validation accuracy. `options` are those of `predict_validation_split`."""
    return score_predictions(trainer, predict_validation_split(trainer, architecture, weights, statistics, **options))


@allow_cancellation()
@torch.no_grad()
def predict_test_split(
    batches: BatchLoader, architecture: Architecture, weights: Tensor, statistics: Tensor
) -> dict[str, Tensor]:
    """Run the stock fp32 module on the CPU, so that the reported accuracy is that of the exported model."""
    network = build_module(architecture, weights, statistics)
    batch_size = max(
        1, min(SCORING_BATCH_SIZE, MAX_MODULE_PIXELS // (architecture.image.height * architecture.image.width))
    )
    inputs = batches.iterate_batches("test", batches.sample_rows("test"), batch_size)
    resized = (resize_images(images.cpu(), architecture.image) for images in inputs)  # in fp32, as the model does
    maxima = [network(images.permute(0, 3, 1, 2)).softmax(1).max(1) for images in resized]
    confidence, predictions = map(torch.cat, zip(*maxima, strict=True))
    return {"confidence": confidence, "predictions": predictions}
