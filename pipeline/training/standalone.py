"""Resumable training of one network with its own weights."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from pipeline.architecture import Architecture, get_backbone
from pipeline.models.bank import UpdateFunction
from pipeline.models.parameters import initialize_statistics, initialize_weights
from pipeline.records.evaluation import EvaluationResult, Failure
from pipeline.records.training import TrainingState
from pipeline.settings import Recipe
from pipeline.training.features import fit_classifier
from pipeline.training.optimizers import get_optimizer_class
from pipeline.training.schedules import list_resolution_stages
from pipeline.training.scoring import predict_test_split, predict_validation_split, score_predictions
from pipeline.training.trainer import Trainer

CURVE_POINT_COUNT = 20
CURVE_IMAGE_COUNT = 2000
IMAGE_SCORES = "image_scores"
FINAL_TENSORS = ("weights", "statistics", "confidence", "predictions")


class TrainingJob(NamedTuple):
    architecture: Architecture
    recipe: Recipe
    steps: int
    seed: int
    score_images: int | None = None
    final: bool = False  # whether to keep a learning curve, the weights and the test predictions
    pretrained: Mapping[str, Tensor] | None = None  # `PretrainedWeights.tensors`
    is_candidate: bool = False  # of successive halving: whether to score each image, and to stay able to continue
    pause_step: int | None = None  # at which this job stops without a result
    curve_point_count: int = CURVE_POINT_COUNT
    fits_classifier: bool = True  # whether a network with a backbone starts from a ridge classifier

    def is_complete(self, training: TrainingState | None) -> bool:
        return training is not None and (training.result is not None or training.step == self.pause_step)


def _get_row_names(recipe: Recipe) -> tuple[str, ...]:
    return "weights", *get_optimizer_class(recipe).state_names


def initialize_training(job: TrainingJob, rows: Sequence[Tensor] = ()) -> TrainingState:
    """Start from `rows`, the weights and optionally the optimizer's state, or else from initial weights."""
    weights = rows[0] if rows else initialize_weights(job.architecture, job.recipe.init, job.seed, job.pretrained)
    names = _get_row_names(job.recipe)
    tensors = {name: torch.zeros_like(weights) for name in names} | dict(zip(names, rows or [weights], strict=False))
    return TrainingState(tensors=tensors | {"statistics": initialize_statistics(job.architecture)})


def release_tensors(job: TrainingJob, training: TrainingState) -> None:
    """If `training` has ended, keep only what `job` still needs, on the CPU."""
    if training.result is None:
        return
    kept = training.tensors if job.is_candidate else FINAL_TENSORS if job.final else ()
    training.tensors = {name: tensor.cpu() for name, tensor in training.tensors.items() if name in kept}


class StandaloneStore:
    """A `ParameterStore` over the tensors of one training."""

    def __init__(self, training: TrainingState, recipe: Recipe) -> None:
        self.rows = [training.tensors[name] for name in _get_row_names(recipe)]
        self.statistics = training.tensors["statistics"]

    def read_parameters(self, architecture: Architecture) -> tuple[Tensor, Tensor]:
        return self.rows[0], self.statistics

    def apply_update(self, architecture: Architecture, update: UpdateFunction, skip: Tensor) -> None:
        update(self.rows)


def train_standalone(trainer: Trainer, job: TrainingJob, training: TrainingState) -> Iterator[None]:
    """Advance `training` until it has a result or pauses, and yield whenever it can be checkpointed."""
    if training.result:
        return
    training.move_tensors(trainer.device)
    store, stages = StandaloneStore(training, job.recipe), list_resolution_stages(job.architecture, job.recipe)
    if not training.step and job.fits_classifier and get_backbone(job.architecture):
        fit_classifier(trainer, stages[0], *store.read_parameters(stages[0]), job.seed)

    def get_stage(step: int) -> Architecture:
        return stages[min(step, job.steps - 1) * len(stages) // job.steps]

    interval = -(-job.steps // job.curve_point_count) if job.final else job.steps
    epoch_steps = trainer.batches.count_epoch_steps(job.recipe.batch_size)
    while training.result is None:
        previous_point_step = round(training.curve[-1][0] * epoch_steps) if training.curve else 0
        point_step = max(previous_point_step + 1, min(job.steps, previous_point_step + interval))
        steps, start_time = range(training.step, min(point_step, job.pause_step or point_step)), time.monotonic()
        schedule = job.steps, training.schedule_start
        for losses in trainer.run_steps(store, get_stage, job.recipe, job.seed, steps, *schedule):
            for loss in losses:
                if loss.value is None:
                    training.result = loss
                    return
                training.loss_sum += loss.value
            training.step += len(losses)
            training.seconds += time.monotonic() - start_time
            yield
            start_time = time.monotonic()
        if training.step < point_step:
            return
        network = job.architecture if training.step >= job.steps else get_stage(training.step - 1)  # as BN has seen it
        accuracy = _score_training(trainer, job._replace(architecture=network), training)
        if accuracy.value is not None:
            mean_loss, training.loss_sum = training.loss_sum / (training.step - previous_point_step), 0.0
            training.curve.append((training.step / epoch_steps, mean_loss, accuracy.value))
        if accuracy.failure or training.step >= job.steps:
            training.result = accuracy


def _score_training(trainer: Trainer, job: TrainingJob, training: TrainingState) -> EvaluationResult:
    """Return the validation accuracy. After the last step, also add the tensors that `job` asks for."""
    network = job.architecture, training.tensors["weights"], training.tensors["statistics"]
    is_last = training.step >= job.steps
    max_images = job.score_images if is_last else CURVE_IMAGE_COUNT
    predictions = predict_validation_split(trainer, *network, max_images=max_images)
    if is_last and not isinstance(predictions, Failure):
        if job.is_candidate:
            training.tensors[IMAGE_SCORES] = compute_brier_skill(*predictions)
        if job.final:
            training.tensors |= predict_test_split(trainer.batches, *network)
    return score_predictions(trainer, predictions)


def compute_brier_skill(logits: Tensor, labels: Tensor) -> Tensor:
    """Return 1 - Brier score / 2 for each image: its accuracy if the prediction is certain, and else less noisy."""
    return 1 - (logits.float().softmax(1) - one_hot(labels, logits.shape[1])).square().sum(1) / 2
