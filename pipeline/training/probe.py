"""A linear probe: how well ridge regression predicts the labels from an untrained network's pooled features."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pipeline.architecture import Architecture
from pipeline.engines.selection import is_out_of_memory
from pipeline.models.parameters import initialize_statistics, initialize_weights
from pipeline.records.evaluation import EvaluationResult, Failure
from pipeline.runtime.signals import allow_cancellation
from pipeline.training.features import extract_training_features
from pipeline.training.trainer import Trainer

MAX_PROBE_IMAGES = 4000
# With fewer validation images, accuracy after a short training is noisier than the probe.
MIN_VALIDATION_IMAGES = 100
RIDGE_PENALTIES = (0.03, 0.1, 0.3, 1, 3, 10, 30)  # times the feature count


def _compute_principal_components(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return S² and U S of the SVD. An eigendecomposition of the smaller Gram matrix is several times faster."""
    if len(features) >= features.shape[1]:
        eigenvalues, eigenvectors = torch.linalg.eigh(features.T @ features)
        return eigenvalues, features @ eigenvectors
    eigenvalues, eigenvectors = torch.linalg.eigh(features @ features.T)
    return eigenvalues, eigenvectors * eigenvalues.clamp(min=0).sqrt()


def compute_leave_one_out_score(features: Tensor, labels: Tensor, balanced: bool) -> float:
    """Return the leave-one-out R² of ridge regression on one-hot `labels`, for the best penalty, and at least 0."""
    features, targets = features.double(), nn.functional.one_hot(labels).double()
    weights = (1 / targets.sum(0)[labels] if balanced else torch.ones_like(targets[:, 0]))[:, None]
    features = (features - features.mean(0)) / (features.std(0) + 1e-3 * features.std())
    targets = targets - targets.mean(0)
    variances, components = _compute_principal_components(features.nan_to_num())
    projected, squares, errors = components.T @ targets, components**2, []
    for penalty in RIDGE_PENALTIES:
        inverse = 1 / (variances + penalty * features.shape[1])
        leverage = squares @ inverse + 1 / len(labels)
        residuals = (targets - components @ (inverse[:, None] * projected)) / (1 - leverage[:, None])
        errors.append((weights * residuals**2).sum())
    return (1 - torch.stack(errors).min() / (weights * targets**2).sum()).nan_to_num().clamp(min=0).item()


def count_probe_images(trainer: Trainer, max_images: int | None) -> int:
    return min(max_images or MAX_PROBE_IMAGES, MAX_PROBE_IMAGES, trainer.batches.count_images("train"))


@allow_cancellation()
@torch.no_grad()
def probe_network(
    trainer: Trainer, architecture: Architecture, pretrained: Mapping[str, Tensor], max_images: int | None, seed: int
) -> EvaluationResult:
    """Score the initial weights of `architecture` on training images, after recalibrating BN on one batch."""
    batches = trainer.batches
    rows = batches.sample_rows("train", count_probe_images(trainer, max_images), seed)
    try:
        weights = initialize_weights(architecture, "he", seed, pretrained).to(trainer.device)
        statistics = initialize_statistics(architecture, trainer.device)
        features = extract_training_features(trainer, architecture, weights, statistics, rows)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return EvaluationResult(failure=Failure.OUT_OF_MEMORY)
    if not features.isfinite().all():
        return EvaluationResult(failure=Failure.NOT_FINITE)
    labels = batches.labels["train"][rows]
    return EvaluationResult(compute_leave_one_out_score(features.cpu(), labels.cpu(), batches.unbalanced))
