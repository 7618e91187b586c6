"""The pooled features of a pretrained network, and the classifier that its fine-tuning starts from."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from pipeline.architecture import Architecture
from pipeline.engines.selection import is_out_of_memory
from pipeline.models.parameters import get_named_views
from pipeline.training.scoring import iterate_shared_batches
from pipeline.training.trainer import Trainer

CLASSIFIER_IMAGE_COUNT = 512
LOGIT_SCALE = 4  # from regression outputs between 0 and 1 to logits


@torch.no_grad()
def extract_training_features(
    trainer: Trainer, architecture: Architecture, weights: Tensor, statistics: Tensor, rows: Tensor
) -> Tensor:
    """The first batch of `rows` overwrites the BN `statistics`."""
    engine = trainer.get_engine(architecture)
    inputs = enumerate(iterate_shared_batches(trainer.batches, "train", rows, architecture.image))
    return torch.cat([engine.extract_features(weights, statistics, images, index == 0) for index, images in inputs])


def fit_classifier(
    trainer: Trainer, architecture: Architecture, weights: Tensor, statistics: Tensor, seed: int
) -> None:
    """Overwrite the classifier in `weights` by ridge regression. A random one would send noise into the backbone."""
    rows = trainer.batches.sample_rows("train", CLASSIFIER_IMAGE_COUNT, seed)
    try:
        features = extract_training_features(trainer, architecture, weights, statistics, rows).cpu().double()
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            return  # the training's smaller batches may still fit
        raise
    targets = one_hot(trainer.batches.labels["train"][rows].cpu(), architecture.classes).double()
    mean = features.mean(0)
    kernel = (features - mean) @ (features - mean).T
    if not 0 < (penalty := kernel.diagonal().mean()) < torch.inf:  # the features are constant or not finite
        return
    coefficients = torch.linalg.solve(kernel + penalty * torch.eye(len(rows)), targets - targets.mean(0))
    matrix = LOGIT_SCALE * coefficients.T @ (features - mean)
    views = get_named_views(architecture, weights, statistics)
    views["classifier.operator.weight"].view_as(matrix).copy_(matrix)
    views["classifier.operator.bias"].copy_(-matrix @ mean)
