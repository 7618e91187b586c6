"""The deadline of `--minutes`, and measurements of the pace. Work is counted in the time of training steps."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch

from pipeline.architecture import Architecture
from pipeline.engines.selection import estimate_compile_seconds
from pipeline.errors import InputError
from pipeline.models.parameters import build_module, initialize_statistics, initialize_weights
from pipeline.runtime import clock
from pipeline.runtime.console import print_status
from pipeline.settings import Recipe
from pipeline.training.executor import Executor, create_bank
from pipeline.training.trainer import Trainer

MAX_MINUTES = 1_000_000
MIN_SECONDS = 5  # to log a network that had almost no training
TIMED_STEP_COUNT, TIMED_IMAGE_COUNT = 3, 64
IMAGES_PER_TRAINING_IMAGE = 3  # that can be scored in the same time
PACE_SAMPLE_COUNT = 3
MAX_COMPILE_FRACTION = 1 / 3  # of the remaining time
REFERENCE_ITERATION_COUNT, REFERENCE_SECONDS = 500_000, 0.045  # CPU time on the machine that measured the fixed costs


@dataclass(frozen=True)
class Deadline:
    end_time: float
    explicit_keys: Collection[str] = ()  # the settings that the user gave
    is_shared: bool = False  # whether later steps need part of the time, as in `run`

    @classmethod
    def from_option(cls, minutes: "float | Self | None") -> Self | None:
        """`run` passes its own deadline to its steps as `minutes`."""
        if minutes is None or isinstance(minutes, cls):
            return minutes
        assert not isinstance(minutes, Deadline)
        if not MIN_SECONDS / 60 <= minutes <= MAX_MINUTES:
            raise InputError(f"--minutes must be from {MIN_SECONDS / 60:.2g} to {MAX_MINUTES:,}, not {minutes}.")
        return cls(clock.get_start_time() + 60 * minutes)

    def with_explicit_keys(self, keys: Collection[str]) -> Self:
        return replace(self, explicit_keys=keys)

    def get_remaining_seconds(self) -> float:
        return self.end_time - clock.read_clock()

    def require_time(self, completed_work: str) -> None:
        if (shortfall := MIN_SECONDS - self.get_remaining_seconds()) > 0:
            raise InputError(
                f"--minutes is too short: {completed_work} left no time to train. Add over {math.ceil(shortfall)} s."
            )

    def has_explicit_length(self, section: str) -> bool:
        return f"{section}.steps" in self.explicit_keys or f"{section}.epochs" in self.explicit_keys


class Pace:
    """Wall-clock seconds for a unit of work: the median of recent samples, which ignores a one-off compilation."""

    def __init__(self, *initial_samples: float) -> None:
        self.samples = deque(initial_samples, PACE_SAMPLE_COUNT)
        self.start_sample()

    def start_sample(self) -> None:
        self.start_time = clock.read_clock()

    def end_sample(self, unit_count: float) -> None:
        self.samples.append((clock.read_clock() - self.start_time) / unit_count)
        self.start_sample()

    @property
    def seconds(self) -> float:
        return max(1e-6, statistics.median_low(self.samples))


def _time_calls(calls: Sequence[Callable[[], object]]) -> float:
    """Return the mean seconds of `calls` without the first, which compiles and allocates."""
    calls[0]()
    pace = Pace()
    for call in calls[1:]:
        call()
    pace.end_sample(len(calls) - 1)
    return pace.seconds


def measure_step_seconds(executor: Executor, networks: Sequence[Architecture], recipe: Recipe) -> float:
    """Return the mean over `networks`, divided by the speed-up that the workers are expected to give."""
    trainer = executor.trainer
    bank = create_bank(recipe, 0, trainer.device)
    bank.allocate_entries(networks)

    def run_step(network: Architecture, step: int) -> None:
        batch = trainer.batches.load_training_batch(0, step, recipe, trainer.augment, network.image)
        trainer.run_step(bank, network, *batch, recipe, 0.0).loss.item()

    steps = range(1 + TIMED_STEP_COUNT)
    seconds = statistics.fmean(_time_calls([partial(run_step, network, i) for i in steps]) for network in networks)
    speedup: float = executor.worker_count
    if trainer.device.type == "cpu":  # local workers share the cores that were just timed
        speedup = max(1, speedup / torch.get_num_threads())
    return seconds / speedup


@torch.no_grad()
def measure_test_seconds(trainer: Trainer, network: Architecture) -> float:
    """Return the time of the test split, which goes through the stock fp32 module on the CPU."""
    batches = trainer.batches
    module = build_module(network, initialize_weights(network, "uniform", 0), initialize_statistics(network))
    rows = batches.sample_rows("train", TIMED_IMAGE_COUNT)

    def predict_batch() -> None:
        for images in batches.iterate_batches("train", rows, len(rows), network.image):
            module(images.cpu().permute(0, 3, 1, 2))

    return _time_calls([predict_batch] * 3) * batches.count_images("test") / len(rows)


def count_scoring_steps(trainer: Trainer, recipe: Recipe) -> float:
    """Return the steps that take about as long as scoring the validation split."""
    return trainer.batches.count_images("validation") / (IMAGES_PER_TRAINING_IMAGE * recipe.batch_size)


def measure_interpreter_slowdown() -> float:
    """Return the factor by which Python code, such as logging, is now slower than on the reference machine."""
    pace = Pace()
    sum(index * index % 7 for index in range(REFERENCE_ITERATION_COUNT))
    pace.end_sample(REFERENCE_SECONDS)
    return pace.seconds


def avoid_slow_compilation(trainer: Trainer, network: Architecture, deadline: Deadline) -> None:
    """Switch `trainer` to the stock modules if compiling the CPU kernels would take too much of the remaining time."""
    seconds = estimate_compile_seconds(network, trainer.device, trainer.bf16) if trainer.batches.use_kernel else 0
    if seconds and seconds * measure_interpreter_slowdown() > MAX_COMPILE_FRACTION * deadline.get_remaining_seconds():
        print_status("There is too little time to compile the CPU kernels. A longer run compiles and caches them.")
        trainer.disable_cpu_kernels()
