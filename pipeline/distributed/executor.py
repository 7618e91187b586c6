"""An `Executor` that distributes the work over Ray workers."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

import ray
import torch
from ray.exceptions import RayError

from pipeline.architecture import Architecture
from pipeline.data import PreparedDataset
from pipeline.data.workers import count_cores
from pipeline.distributed.connection import (
    allocate_cluster_workers,
    allocate_workers,
    connect_to_ray,
    start_private_ray,
)
from pipeline.distributed.data_parallel import create_rendezvous_url, join_process_group, load_replica, train_chunk
from pipeline.distributed.pool import MAX_ATTEMPTS, Task, WorkerPool, make_lost_worker_error
from pipeline.distributed.worker import WorkerDataset, score_child, train_time_slice
from pipeline.models.bank import Bank
from pipeline.records.evaluation import EvaluationResult, Failure
from pipeline.records.training import TrainingState, TrainingStates
from pipeline.settings import Settings
from pipeline.training.executor import BankTrainingSpec
from pipeline.training.standalone import TrainingJob, initialize_training
from pipeline.training.trainer import Trainer

TIME_SLICE_SECONDS = 2.0  # of a standalone training, between copies of its state to the driver
CHUNK_SECONDS = 5.0  # of the bank's training, between copies to the driver, which may be 100 MB
OUT_OF_MEMORY = EvaluationResult(failure=Failure.OUT_OF_MEMORY)


class RayExecutor:
    def __init__(
        self, trainer: Trainer, data: PreparedDataset, settings: Settings, worker_count: int | None, address: str | None
    ) -> None:
        """Without an `address`, the workers are on this machine, and on GPUs if `trainer` is."""
        self.trainer = trainer
        with ExitStack() as stack:
            if address:
                stack.enter_context(connect_to_ray(address))
                allocation = allocate_cluster_workers(worker_count)
            else:
                core_count, gpu_count = count_cores(), torch.cuda.device_count() if trainer.device.type == "cuda" else 0
                allocation = allocate_workers([core_count], gpu_count, worker_count, "this machine")
                stack.enter_context(connect_to_ray(stack.enter_context(start_private_ray(core_count, gpu_count))))
            if allocation.uses_gpu == (trainer.device.type == "cuda"):  # one precision for heterogeneous nodes
                settings = settings.model_copy(update={"precision": "bf16" if trainer.bf16 else "fp32"})
            splits = {name: data.split(name)[:] for name in data.counts}
            worker_data = WorkerDataset(splits, data.mean, data.std, data.mirror, data.unbalanced)
            self.pool, self.worker_count = WorkerPool(allocation, worker_data, settings), allocation.worker_count
            self._updates_per_chunk = 1
            deque(self.pool.wait_until_started(), 0)
            self._resources = stack.pop_all()

    def train_bank(self, bank: Bank, spec: BankTrainingSpec, steps: range) -> Iterator[list[EvaluationResult]]:
        """Of N workers, rank r runs `steps[r::N]`."""
        size, failure_count, is_loaded = self.worker_count, 0, False
        while steps:
            chunk = steps[: size * self._updates_per_chunk]
            try:
                if not is_loaded:
                    yield from self._broadcast_bank(bank, spec)
                results = yield from self.pool.run_collective([(train_chunk, chunk)] * size)
            except RayError as error:
                self.pool.replace_workers(*range(size))  # the others may be blocked in an all-reduce
                failure_count, is_loaded = failure_count + 1, False
                if failure_count >= MAX_ATTEMPTS:
                    raise make_lost_worker_error(error) from None
                continue
            bank.values.copy_(torch.tensor(results[0].bank_values))
            steps, failure_count, is_loaded = steps[len(chunk) :], 0, True
            max_updates = int(CHUNK_SECONDS / results[0].seconds * len(results[0].losses))
            self._updates_per_chunk = max(1, min(max_updates, 4 * self._updates_per_chunk))
            yield [results[index % size].losses[index // size] for index in range(len(chunk))]

    def _broadcast_bank(self, bank: Bank, spec: BankTrainingSpec) -> Iterator[list[EvaluationResult]]:
        """Give every worker a replica. The process group is created again after a worker is replaced."""
        pool, size = self.pool, self.worker_count
        if not pool.has_process_group:
            yield from pool.wait_until_started()
            (url,) = yield from pool.run_collective([(create_rendezvous_url,)])
            yield from pool.run_collective([(join_process_group, url, rank, size) for rank in range(size)])
            pool.has_process_group = True
        entries = ray.put({name: entry.cpu().numpy() for name, entry in bank.get_entries().items()})
        yield from pool.run_collective([(load_replica, entries, ray.put(spec))] * size)

    def score_on_bank(
        self, bank: Bank, children: Mapping[int, Architecture], max_images: int | None, seed: int
    ) -> Iterator[tuple[int, EvaluationResult]]:
        def make_task(key: int) -> Task:
            parameters = [tensor.cpu() for tensor in bank.read_parameters(children[key])]
            return score_child, children[key], parameters, max_images, seed

        pending_keys, results = deque(children), {}
        for key, result in filter(None, self.pool.run_queue(deque(children), make_task)):
            results[key] = result or OUT_OF_MEMORY
            while pending_keys and pending_keys[0] in results:
                yield pending_keys[0], results[pending_keys.popleft()]

    def run_jobs(self, jobs: Mapping[str, TrainingJob], trainings: TrainingStates) -> Iterator[None]:
        """Jobs run in time slices, so that `trainings` always holds recent progress."""

        def make_task(name: str) -> Task:
            training = trainings.get(name) or initialize_training(jobs[name])
            training.move_tensors("cpu")
            return train_time_slice, jobs[name]._replace(pretrained=None), training, TIME_SLICE_SECONDS

        queue = deque(name for name, job in jobs.items() if not job.is_complete(trainings.get(name)))
        for finished in self.pool.run_queue(queue, make_task):
            if finished:
                name, training = finished
                previous = trainings.get(name) or TrainingState()
                trainings[name] = training or previous.model_copy(update={"tensors": {}, "result": OUT_OF_MEMORY})
                if not jobs[name].is_complete(trainings[name]):
                    # The last jobs alternate, so that they finish together and no worker is idle.
                    queue.insert(len(queue) if len(queue) < self.worker_count else 0, name)
            yield
        trainings.update({name: trainings.pop(name) for name in jobs})  # in the order of `jobs`

    def close(self) -> None:
        self._resources.close()
