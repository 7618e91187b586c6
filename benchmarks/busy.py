"""Time a training step while other processes use the cores, for several spin counts of the OpenMP threads.

    python benchmarks/busy.py [--spins 300000 3000] [--busy-processes 0 1 2] [--rounds 3]

GNU OpenMP reads its spin count once, so every figure comes from a new process.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from statistics import median
from unittest.mock import patch

from train_step import DEFAULT_SETUP, Case, make_product_steps, make_stock_steps, sample_children

DURATION_SECONDS = 2


def measure_step_milliseconds() -> list[float]:
    """Return the mean step time of a child of the `cpu` profile's size, on the kernels and on the stock modules."""
    case = Case()
    space, chromosome_sets = sample_children(case, 0)
    children, means = [space.decode_proxy(chromosome_sets[0][0])], []
    for step in (make_product_steps(case, children), make_stock_steps(case, children, DEFAULT_SETUP)):
        step()
        start_time, count = time.perf_counter(), 0
        while time.perf_counter() - start_time < DURATION_SECONDS:
            step()
            count += 1
        means.append(1000 * (time.perf_counter() - start_time) / count)
    return means


def measure_under_load(spin_count: str, process_count: int) -> list[float]:
    with ExitStack() as stack, patch.dict(os.environ, GOMP_SPINCOUNT=spin_count):
        for _ in range(process_count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        return (
            stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))).submit(measure_step_milliseconds).result()
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--spins", nargs="+", default=["300000", "3000"])
    parser.add_argument("--busy-processes", type=int, nargs="+", default=[0, 1, 2], help="each uses one core")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Busy processes | Spin count | Kernels, ms (range) | Stock modules, ms (range) |\n" + "|---" * 4 + "|")
    for process_count in options.busy_processes:
        rounds = [
            [measure_under_load(spin_count, process_count) for spin_count in options.spins]
            for _ in range(options.rounds)
        ]
        for spin_count, pairs in zip(options.spins, zip(*rounds, strict=True), strict=True):
            cells = (f"{median(side):,.0f} ({min(side):,.0f} to {max(side):,.0f})" for side in zip(*pairs, strict=True))
            print(f"| {process_count} | {spin_count} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
