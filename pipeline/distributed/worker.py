"""The code that runs in a worker's process."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from pipeline.architecture import Architecture
from pipeline.engines.selection import choose_device
from pipeline.records.evaluation import EvaluationResult
from pipeline.records.training import TrainingState
from pipeline.settings import Settings
from pipeline.training.batches import BatchLoader
from pipeline.training.scoring import score_network
from pipeline.training.standalone import TrainingJob, release_tensors, train_standalone
from pipeline.training.trainer import Trainer

if TYPE_CHECKING:
    from pipeline.distributed.data_parallel import DataParallelBank


class WorkerDataset(NamedTuple):
    """Prepared data as arrays. The workers of a node read one copy, in Ray's object store."""

    splits: dict[str, tuple[np.ndarray, np.ndarray]]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    mirror: bool
    unbalanced: bool


class Worker:
    bank: "DataParallelBank"

    def __init__(self, data: WorkerDataset, settings: Settings, thread_count: int, uses_gpu: bool) -> None:
        torch.set_num_threads(thread_count)
        device = choose_device("cuda:0" if uses_gpu else "cpu")  # Ray exposes only the worker's own GPU
        batches = BatchLoader(data.splits, data.mean, data.std, device, mirror=data.mirror, unbalanced=data.unbalanced)
        self.trainer = Trainer(batches, settings)

    def run_task(self, task: Callable[..., Any], *arguments: Any) -> Any:
        return task(self, *arguments)


def train_time_slice(worker: Worker, job: TrainingJob, training: TrainingState, seconds: float) -> TrainingState:
    """Continue a training for about `seconds`."""
    deadline = time.monotonic() + seconds
    for _ in train_standalone(worker.trainer, job, training):
        if time.monotonic() > deadline:
            break
    release_tensors(job, training)
    training.move_tensors("cpu")
    return training


def score_child(
    worker: Worker, child: Architecture, parameters: list[torch.Tensor], max_images: int | None, seed: int
) -> EvaluationResult:
    weights, statistics = (tensor.to(worker.trainer.device) for tensor in parameters)
    return score_network(worker.trainer, child, weights, statistics, calibrate=True, max_images=max_images, seed=seed)
