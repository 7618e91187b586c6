"""The driver's pool of workers: task scheduling, and the replacement of lost workers."""

import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError, RayTaskError

from pipeline.distributed.connection import WorkerAllocation
from pipeline.distributed.worker import Worker, WorkerDataset
from pipeline.errors import ExecutionError
from pipeline.records.evaluation import Failure
from pipeline.settings import Settings

Task = tuple[Any, ...]  # a function that takes a `Worker`, and its other arguments

MAX_ATTEMPTS = 3
POLL_SECONDS = 1.0
START_TIMEOUT_SECONDS = 300  # long enough for a node to be replaced


def _describe_error(error: RayError) -> str:
    return str(error.cause if isinstance(error, RayTaskError) else error).strip().splitlines()[-1]


def make_lost_worker_error(error: RayError) -> ExecutionError:
    cause = Failure.OUT_OF_MEMORY if is_memory_kill(error) else _describe_error(error)
    return ExecutionError(
        f"A worker was lost {MAX_ATTEMPTS} times on one task ({cause}). Check the nodes, then resume."
    )


def is_memory_kill(error: RayError) -> bool:
    return isinstance(error, OutOfMemoryError) or (isinstance(error, ActorDiedError) and "low on memory" in str(error))


class WorkerPool:
    def __init__(self, allocation: WorkerAllocation, data: WorkerDataset, settings: Settings) -> None:
        self.size, thread_count, uses_gpu = allocation
        self._actor_class = ray.remote(num_cpus=0 if uses_gpu else thread_count, num_gpus=int(uses_gpu))(Worker)
        self._actor_arguments = ray.put(data), settings, thread_count, uses_gpu
        self.workers: dict[int, Any] = {}  # by rank
        self.starting: dict[int, ray.ObjectRef] = {}  # by rank, a call that returns once the worker has started
        self.has_process_group = False
        self._failed_start_counts: Counter[int] = Counter()
        self.replace_workers(*range(self.size))

    def replace_workers(self, *ranks: int) -> None:
        for rank in ranks:
            if rank in self.workers:
                ray.kill(self.workers[rank])
            self.workers[rank] = self._actor_class.remote(*self._actor_arguments)
            self.starting[rank] = self.workers[rank].run_task.remote(id)
        self.has_process_group, self._start_deadline = False, time.monotonic() + START_TIMEOUT_SECONDS

    def _poll_calls(self, running: Sequence[ray.ObjectRef] = ()) -> ray.ObjectRef | None:
        """Return a call of `running` that finishes within `POLL_SECONDS`, and restart workers that fail to start."""
        ranks = {call: rank for rank, call in self.starting.items()}
        finished, _ = ray.wait([*ranks, *running], timeout=POLL_SECONDS)
        if not finished:
            if not running and time.monotonic() > self._start_deadline:
                raise ExecutionError(
                    f"Only {self.size - len(self.starting)} of {self.size} workers started in {START_TIMEOUT_SECONDS}"
                    " seconds. Free the cluster's resources, or resume with fewer --workers."
                )
            return None
        if (rank := ranks.get(finished[0])) is None:
            return finished[0]
        try:
            ray.get(self.starting.pop(rank))
            del self._failed_start_counts[rank]
        except RayError as error:
            self._failed_start_counts[rank] += 1
            if self._failed_start_counts[rank] >= MAX_ATTEMPTS:
                raise ExecutionError(
                    f"A worker cannot start ({_describe_error(error)}). Every node needs this version of eblock-nas."
                ) from None
            self.replace_workers(rank)
        return None

    def wait_until_started(self) -> Iterator[list[Any]]:
        """Yield an empty list while waiting."""
        while self.starting:
            self._poll_calls()
            yield []

    def run_collective(self, tasks: Sequence[Task]) -> Generator[list[Any], None, list[Any]]:
        """Run `tasks[rank]` on each worker and return the results. Yield an empty list while waiting."""
        pending = calls = [self.workers[rank].run_task.remote(*task) for rank, task in enumerate(tasks)]
        while pending:
            if finished := self._poll_calls(pending):
                ray.get(finished)  # raise at once, as the other workers may be blocked on the failed one
                pending = [call for call in pending if call != finished]
            else:
                yield []
        return ray.get(calls)

    def run_queue[Key: Hashable](
        self, queue: deque[Key], make_task: Callable[[Key], Task]
    ) -> Iterator[tuple[Key, Any] | None]:
        """Yield each key with its task's result, and None while waiting. The caller may add to `queue`.

        The result is None for a task whose worker was killed for lack of memory in every attempt.
        """
        running: dict[ray.ObjectRef, tuple[int, Key]] = {}
        attempt_counts: Counter[Key] = Counter()
        while queue or running:
            for rank in sorted(self.workers.keys() - self.starting.keys() - {rank for rank, _ in running.values()}):
                if queue:
                    key = queue.popleft()
                    running[self.workers[rank].run_task.remote(*make_task(key))] = rank, key
            if not (finished := self._poll_calls(list(running))):
                yield None
                continue
            rank, key = running.pop(finished)
            try:
                result = ray.get(finished)
            except RayTaskError:
                raise  # the task's own exception, which a retry would repeat
            except RayError as error:
                self.replace_workers(rank)
                attempt_counts[key] += 1
                if attempt_counts[key] < MAX_ATTEMPTS:
                    queue.appendleft(key)
                    continue
                if not is_memory_kill(error):
                    raise make_lost_worker_error(error) from None
                result = None
            del attempt_counts[key]
            yield key, result
