"""The interface through which searches, retrainings and audits train, and its single-process implementation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from pipeline.architecture import Architecture
from pipeline.data import PreparedDataset
from pipeline.models.bank import Bank
from pipeline.records.evaluation import EvaluationResult
from pipeline.records.training import TrainingStates
from pipeline.settings import Recipe, Settings
from pipeline.training.batches import BatchLoader
from pipeline.training.optimizers import get_optimizer_class
from pipeline.training.scoring import score_network
from pipeline.training.standalone import TrainingJob, initialize_training, release_tensors, train_standalone
from pipeline.training.trainer import Trainer


def create_bank(recipe: Recipe, seed: int, device: torch.device) -> Bank:
    """Return an empty bank with rows for the state of `recipe`'s optimizer."""
    return Bank(seed, recipe.init, device, len(get_optimizer_class(recipe).state_names))


class BankTrainingSpec(NamedTuple):
    """A training of `step_count` steps, in which `architectures` take one step each in round-robin order."""

    architectures: Sequence[Architecture]
    recipe: Recipe
    seed: int
    step_count: int

    def get_architecture(self, step: int) -> Architecture:
        return self.architectures[step % len(self.architectures)]


class Executor(Protocol):
    """The methods are generators. At every yield, the `bank` or `trainings` that they change can be checkpointed."""

    trainer: Trainer
    worker_count: int

    def train_bank(self, bank: Bank, spec: BankTrainingSpec, steps: range) -> Iterator[list[EvaluationResult]]:
        """Yield the losses of `steps` in order, in chunks that may be empty."""

    def score_on_bank(
        self, bank: Bank, children: Mapping[int, Architecture], max_images: int | None, seed: int
    ) -> Iterator[tuple[int, EvaluationResult]]:
        """Yield each key of `children` in order, with its accuracy under recalibrated BN statistics."""

    def run_jobs(self, jobs: Mapping[str, TrainingJob], trainings: TrainingStates) -> Iterator[None]:
        """Start or continue `trainings[name]` for each job, until it has a result or pauses."""

    def close(self) -> None: ...


class LocalExecutor:
    worker_count = 1

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def train_bank(self, bank: Bank, spec: BankTrainingSpec, steps: range) -> Iterator[list[EvaluationResult]]:
        return self.trainer.run_steps(bank, spec.get_architecture, spec.recipe, spec.seed, steps, spec.step_count)

    def score_on_bank(
        self, bank: Bank, children: Mapping[int, Architecture], max_images: int | None, seed: int
    ) -> Iterator[tuple[int, EvaluationResult]]:
        for key, child in children.items():
            parameters = bank.read_parameters(child)
            yield key, score_network(self.trainer, child, *parameters, calibrate=True, max_images=max_images, seed=seed)

    def run_jobs(self, jobs: Mapping[str, TrainingJob], trainings: TrainingStates) -> Iterator[None]:
        for name, job in jobs.items():
            if name not in trainings:
                trainings[name] = initialize_training(job)
            yield from train_standalone(self.trainer, job, trainings[name])
            release_tensors(job, trainings[name])
            yield

    def close(self) -> None:
        pass


def create_local_executor(
    data: PreparedDataset, settings: Settings, device: torch.device | str = "cpu"
) -> LocalExecutor:
    return LocalExecutor(Trainer(BatchLoader.from_dataset(data, torch.device(device)), settings))
