"""The training loop, for the bank, for standalone networks and for data-parallel workers."""

import math
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pipeline.architecture import Architecture
from pipeline.engines.selection import is_out_of_memory, make_engine, should_use_kernels, uses_bf16
from pipeline.models.bank import UpdateFunction
from pipeline.records.evaluation import EvaluationResult, Failure
from pipeline.runtime.seeds import derive_seed
from pipeline.settings import Length, Recipe, Settings
from pipeline.training.batches import BatchLoader
from pipeline.training.loss import compute_loss
from pipeline.training.optimizers import Optimizer, get_optimizer_class
from pipeline.training.schedules import compute_fine_tune_factor, compute_learning_rate

CHUNK_SECONDS = 0.5  # between synchronisations with the device, at which the training can be interrupted
BN_MOMENTUM = 0.1
CACHED_ARCHITECTURES = 64


class ParameterStore(Protocol):
    """Holds weights and optimizer state between steps."""

    def read_parameters(self, architecture: Architecture) -> tuple[Tensor, Tensor]:
        """Return the flat weights and BN statistics."""

    def apply_update(self, architecture: Architecture, update: UpdateFunction, skip: Tensor) -> None:
        """Call `update` on the weights and the optimizer's state. `skip` is 1 if `update` changes nothing."""


class StepResult(NamedTuple):
    loss: Tensor  # NaN if the step was skipped
    failure_if_skipped: Failure


class Trainer:
    def __init__(self, batches: BatchLoader, settings: Settings) -> None:
        self.batches, self.device, self.augment = batches, batches.device, settings.augment
        self.bf16 = uses_bf16(settings.precision, self.device)
        kernels = should_use_kernels(settings, self.device)
        cache = lru_cache(CACHED_ARCHITECTURES)
        self.get_engine = cache(partial(make_engine, device=self.device, bf16=self.bf16, kernels=kernels))
        self.use_optimizer_graphs = bool(settings.gpu_kernels)
        self.get_optimizer = cache(self._make_optimizer)
        labels = batches.labels["train"]
        self.class_prior = labels.bincount() / len(labels) if batches.unbalanced else None
        if not settings.kernels:
            self.disable_cpu_kernels()

    def disable_cpu_kernels(self) -> None:
        self.batches.use_kernel = False
        if self.device.type == "cpu":
            self.get_engine = lru_cache(CACHED_ARCHITECTURES)(partial(self.get_engine.__wrapped__, kernels=False))

    def _make_optimizer(self, architecture: Architecture, recipe: Recipe) -> Optimizer:
        return get_optimizer_class(recipe)(architecture, recipe, self.device, self.use_optimizer_graphs)

    def count_steps(self, length: Length, recipe: Recipe) -> int:
        return length.count_steps(self.batches.count_images("train"), recipe.batch_size)

    def run_step(
        self,
        store: ParameterStore,
        architecture: Architecture,
        images: Tensor,
        labels: Tensor,
        recipe: Recipe,
        learning_rate: float,
        bn_momentum: float = BN_MOMENTUM,
    ) -> StepResult:
        """Run one optimizer step. It is skipped if the loss or the gradient is not finite, or memory runs out."""
        weights, statistics = store.read_parameters(architecture)
        try:
            engine = self.get_engine(architecture)
            logits = engine.forward(weights, statistics, images, bn_momentum).detach().requires_grad_()
            loss = compute_loss(logits, labels, recipe.label_smoothing, self.class_prior)
            gradient = engine.backward(torch.autograd.grad(loss, logits)[0])
            norm = torch.linalg.vector_norm(gradient)
            if recipe.clip:
                gradient *= (recipe.clip / norm).clamp(max=1)
            result = StepResult(loss.detach().where((loss.detach() + norm).isfinite(), math.nan), Failure.NOT_FINITE)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            result = StepResult(weights.new_full((), math.nan), Failure.OUT_OF_MEMORY)
            gradient = torch.zeros_like(weights)
        # A skipped step also reaches the store, because data-parallel workers wait for each other there.
        optimizer, skip = self.get_optimizer(architecture, recipe), result.loss.isnan().float()
        store.apply_update(architecture, lambda rows: optimizer.apply_update(rows, gradient, learning_rate, skip), skip)
        return result

    def run_steps(
        self,
        store: ParameterStore,
        get_architecture: Callable[[int], Architecture],
        recipe: Recipe,
        seed: int,
        steps: range,
        step_count: int,
        schedule_start: int = 0,
    ) -> Iterator[list[EvaluationResult]]:
        """Run `steps` of a training of `step_count` steps, and yield their losses in chunks."""
        results, deadline = [], time.monotonic() + CHUNK_SECONDS
        recipe = recipe.model_copy(update={"steps": 1, "epochs": None})  # the key of the cached optimizer
        for step in steps:
            architecture = get_architecture(step)
            if architecture.layer_options.dropout:
                torch.manual_seed(derive_seed(seed, "dropout", step))
            images, labels = self.batches.load_training_batch(seed, step, recipe, self.augment, architecture.image)
            learning_rate = compute_learning_rate(recipe, step - schedule_start, max(1, step_count - schedule_start))
            learning_rate *= compute_fine_tune_factor(recipe, architecture)
            # A cumulative average at first, so that the initial BN statistics do not bias a short training.
            bn_momentum = max(BN_MOMENTUM, 1 / (step + 1))
            results.append(self.run_step(store, architecture, images, labels, recipe, learning_rate, bn_momentum))
            if step == steps[-1] or time.monotonic() > deadline:
                losses = torch.stack([result.loss for result in results]).tolist()
                yield [
                    EvaluationResult(failure=result.failure_if_skipped) if math.isnan(loss) else EvaluationResult(loss)
                    for loss, result in zip(losses, results, strict=True)
                ]
                results, deadline = [], time.monotonic() + CHUNK_SECONDS
