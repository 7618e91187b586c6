"""Time two one-core Ray workers against one process on one core, with the `cpu-elastic` profile.

    python benchmarks/workers.py --data cifar10 [--json FILE]

The single process does not use Ray. The benchmark needs two idle cores and about three minutes.
"""

import argparse
import json
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

import ray
import torch

from pipeline.data import prepare
from pipeline.distributed import RayExecutor
from pipeline.distributed.connection import start_private_ray
from pipeline.engines.selection import describe_hardware
from pipeline.search import Search, create_search
from pipeline.settings import SettingsOverrides
from pipeline.training.executor import BankTrainingSpec, Executor, create_local_executor
from pipeline.training.standalone import TrainingJob

CHILD_COUNT = 8
BANK_STEP_FACTOR = 4  # times --steps


def measure_seconds(work: Iterator[object]) -> float:
    start_time = time.perf_counter()
    deque(work, 0)
    return time.perf_counter() - start_time


def compare_executors(search: Search, parallel: Executor, step_count: int, round_count: int) -> dict[str, Any]:
    """The executors alternate, after an untimed round that compiles the kernels and forms the process group."""
    random, recipe = Random(search.settings.seed), search.settings.search
    children = [search.space.decode_proxy(search.constrained_space.sample(random)) for _ in range(CHILD_COUNT)]
    search.bank.allocate_entries(children)

    def train_from_scratch(executor: Executor, steps: int) -> Iterator[object]:
        jobs = [TrainingJob(child, recipe, steps, 0, recipe.score_images) for child in children]
        return executor.run_jobs({str(index): job for index, job in enumerate(jobs)}, {})

    def train_bank(executor: Executor, steps: int) -> Iterator[object]:
        return executor.train_bank(search.bank, BankTrainingSpec(children, recipe, 0, steps), range(steps))

    results = {}
    workloads = ("scratch", train_from_scratch, step_count), ("bank", train_bank, BANK_STEP_FACTOR * step_count)
    for name, train, steps in workloads:
        _, *seconds = (
            [measure_seconds(train(executor, round_steps)) for executor in (search.executor, parallel)]
            for round_steps in [min(steps, 2 * CHILD_COUNT), *[steps] * round_count]
        )
        speedups = sorted(one_process / two_workers for one_process, two_workers in seconds)
        results[name] = {"steps": steps, "seconds_one_and_two": seconds, "speedup": median(speedups)}
        print(f"{name}: {median(speedups):.2f}x ({speedups[0]:.2f} to {speedups[-1]:.2f})", flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="a data set's name or path")
    parser.add_argument("--steps", type=int, default=100, help="of each child from scratch; the bank takes 4x")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", help="changes to the profile")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    settings = SettingsOverrides.read(set=arguments.set, seed=arguments.seed).resolve_settings("cpu-elastic")
    data = prepare(arguments.data, settings.data)
    search = create_search(settings, data, create_local_executor(data, settings))
    results: dict[str, Any] = {"hardware": describe_hardware(search.bank.device), "data": data.name}
    results |= {"torch": torch.__version__, "ray": ray.__version__, "seed": arguments.seed}
    print(results)
    with (
        start_private_ray(2, 0) as address,
        closing(RayExecutor(search.executor.trainer, data, search.settings, 2, address)) as parallel,
    ):
        results |= compare_executors(search, parallel, arguments.steps, arguments.rounds)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
