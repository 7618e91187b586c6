"""Check the training step on a GPU against the CPU, and time it against stock PyTorch.

    python benchmarks/gpu.py [--only PART ...] [--kernel-times] [--json FILE]
    python benchmarks/gpu.py --device cpu --tiny

The `mobile` parts time that space at batch 64, and the others use the 2020 paper's size.
Images are random: it needs no data set and no MLflow. It exits 1 if the device's results differ from the CPU's.
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from random import Random
from statistics import fmean, geometric_mean, median
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline.architecture import Architecture, Shape, count_macs, count_params
from pipeline.architecture.backbones import BACKBONES
from pipeline.engines.selection import choose_device, describe_hardware
from pipeline.errors import InputError
from pipeline.models.bank import Bank
from pipeline.models.module import Network
from pipeline.models.parameters import build_module, initialize_statistics, initialize_weights
from pipeline.models.pretrained import AUTO_NAMES
from pipeline.records.dataset import DatasetInfo
from pipeline.search import create_search
from pipeline.settings import Recipe, Settings, SettingsOverrides, change_settings
from pipeline.spaces import make_space
from pipeline.spaces.mobile import RESOLUTIONS
from pipeline.training.batches import BatchLoader
from pipeline.training.executor import LocalExecutor, create_bank
from pipeline.training.standalone import StandaloneStore, TrainingJob, initialize_training
from pipeline.training.trainer import Trainer

CLASS_COUNT = 10
LEARNING_RATE = 0.01
ROUND_COUNT = 5
CHILD_COUNT = 3
TOLERANCE = 0.02  # relative to the norm
MOBILE_IMAGE = Shape(176, 176, 3)
MOBILE_CHILD_COUNT = 4
MAX_MOBILE_MACS = 450_000_000  # the budget of the `gpu` profile
PROFILED_STEP_COUNT = 5

Step = Callable[[], Any]


def compute_relative_error(value: Tensor, expected: Tensor) -> float:
    return ((value.cpu() - expected).norm() / expected.norm()).item()


class Benchmark:
    def __init__(self, device: torch.device, tiny: bool, seed: int, kernel_times: bool) -> None:
        self.device, self.tiny, self.random, self.kernel_times = device, tiny, Random(seed), kernel_times
        changes = "gpu_kernels=true" + " space.depth=2 space.growth=4" * tiny
        self.settings = SettingsOverrides.read("paper-2020", changes, seed).resolve_settings("")
        self.recipe = self.settings.search
        self.shape, self.steps_per_round = ((8, 8, 3), 2) if tiny else ((32, 32, 3), 20)
        self.batch_sizes = [8] if tiny else [64, 512]
        self.space = make_space(self.settings, self.shape, CLASS_COUNT)
        counts, generator = (256, 64) if tiny else (50_000, 5_000), np.random.default_rng(seed)
        splits = {
            name: (
                generator.integers(256, size=(count, *self.shape), dtype=np.uint8),
                generator.integers(CLASS_COUNT, size=count),
            )
            for name, count in zip(("train", "validation"), counts, strict=True)
        }
        self.batches = BatchLoader(splits, [127.5] * 3, [74.0] * 3, device, mirror=True)
        self.trainer = Trainer(self.batches, self.settings)
        self.child = self.sample_child()

    def sample_child(self) -> Architecture:
        return self.space.decode_proxy(self.space.sample_chromosome(self.random))

    def load_batch(self, batch_size: int, size: Shape | None = None) -> tuple[Tensor, Tensor]:
        return self.batches.load_training_batch(
            0, 0, self.recipe.model_copy(update={"batch_size": batch_size}), augment=False, size=size
        )

    def time_step(self, step: Step, repeat_count: int = 1) -> float:
        synchronize = torch.get_device_module(self.device).synchronize
        synchronize(self.device)
        start_time = time.perf_counter()
        for _ in range(repeat_count):
            step()
        synchronize(self.device)
        return (time.perf_counter() - start_time) / repeat_count

    def check_correctness(self) -> dict[str, Any]:
        """Return the relative errors of the logits and the gradient, against the stock modules in fp64 on the CPU.

        Every bf16 gradient has a large error, so the bf16 tolerance adds twice the error of the stock modules.
        """
        images, labels = self.load_batch(self.batch_sizes[0] // 2)

        def run_stock(network: Network, images: Tensor, bf16: bool) -> list[Tensor]:
            with torch.autocast(images.device.type, torch.bfloat16, enabled=bf16):
                logits = network.train()(images.permute(0, 3, 1, 2))
                loss = functional.cross_entropy(logits, labels.to(images.device))
            return [logits, torch.cat([part.flatten() for part in torch.autograd.grad(loss, [*network.parameters()])])]

        def run_engine(child: Architecture, weights: Tensor, precision: str) -> list[Tensor]:
            engine = Trainer(self.batches, change_settings(self.settings, {"precision": precision})).get_engine(child)
            logits = engine.forward(weights.to(self.device), initialize_statistics(child, self.device), images, 0.1)
            (logit_gradient,) = torch.autograd.grad(functional.cross_entropy(logits.requires_grad_(), labels), logits)
            return [logits, engine.backward(logit_gradient)]

        rows = []
        for child in [self.sample_child() for _ in range(CHILD_COUNT)]:
            weights = initialize_weights(child, "he", self.settings.seed)
            network = build_module(child, weights, initialize_statistics(child))
            expected = run_stock(network.double(), images.cpu().double(), bf16=False)
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                implementations = {precision: run_engine(child, weights, precision) for precision in ("fp32", "bf16")}
            implementations["stock bf16"] = run_stock(network.float().to(self.device), images, bf16=True)
            rows.append(
                {
                    name: list(map(compute_relative_error, implementation, expected))
                    for name, implementation in implementations.items()
                }
            )
        passed = all(
            row["fp32"][part] < TOLERANCE and row["bf16"][part] < TOLERANCE + 2 * row["stock bf16"][part]
            for row in rows
            for part in range(2)
        )
        return {"passed": passed, "errors_of_logits_and_gradient": rows}

    def make_product_step(self, bank: Bank, child: Architecture, batch_size: int) -> Step:
        bank.allocate_entries([child])
        images, labels = self.load_batch(batch_size)
        return lambda: self.trainer.run_step(bank, child, images, labels, self.recipe, LEARNING_RATE)

    def make_standalone_step(self, child: Architecture, recipe: Recipe, batch_size: int) -> Step:
        training = initialize_training(TrainingJob(child, recipe, 1, self.settings.seed))
        training.move_tensors(self.device)
        store, (images, labels) = StandaloneStore(training, recipe), self.load_batch(batch_size, child.image)
        return lambda: self.trainer.run_step(store, child, images, labels, recipe, LEARNING_RATE)

    def make_stock_step(self, child: Architecture, recipe: Recipe, batch_size: int, compiled: bool) -> Step:
        network: Any = Network(child).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimizer_class: Any = torch.optim.AdamW
        if recipe.optimizer == "sgd":
            optimizer_class = partial(torch.optim.SGD, momentum=recipe.momentum, nesterov=True)
        optimizer = optimizer_class(network.parameters(), LEARNING_RATE, weight_decay=recipe.weight_decay, fused=True)
        model = torch.compile(network, mode="reduce-overhead", dynamic=False) if compiled else network
        images, labels = self.load_batch(batch_size, child.image)

        def step() -> None:
            optimizer.zero_grad()
            torch.compiler.cudagraph_mark_step_begin()
            # Stock gets cuDNN's autotuner, which is too slow for a search that changes the child.
            with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                with torch.autocast(self.device.type, torch.bfloat16, enabled=self.trainer.bf16):
                    loss = functional.cross_entropy(model(images.permute(0, 3, 1, 2)), labels)
                loss.backward()
            optimizer.step()

        return step

    def print_kernel_times(self, step: Step) -> None:
        """Print the most expensive kernels of `step`, or its operators on a CPU. Kernels on two streams overlap."""
        with torch.profiler.profile() as profile:
            self.time_step(step, PROFILED_STEP_COUNT)
        durations = defaultdict(list)
        for event in profile.events():
            if event.device_type.name.lower() == self.device.type:
                durations[event.name[:60]].append(event.time_range.elapsed_us())
        rows = sorted(durations.items(), key=lambda row: -sum(row[1]))[:18]
        print(f"{'us per step':>12}{'launches':>9}{'longest':>9}  kernel")
        rows.append(("all", list(chain.from_iterable(durations.values()))))
        for name, times in rows:
            total, count = sum(times) / PROFILED_STEP_COUNT, len(times) / PROFILED_STEP_COUNT
            print(f"{total:12.0f}{count:9.0f}{max(times, default=0):9.0f}  {name}")

    def compare_implementations(self, ours: Step, **stock: Step) -> dict[str, Any]:
        """Return the milliseconds per step. The implementations alternate in each round."""
        steps = {"ours": ours, **stock}
        warmup_seconds = {name: 5 * self.time_step(step, 5) for name, step in steps.items()}
        rounds = [
            {name: 1000 * self.time_step(step, self.steps_per_round) for name, step in steps.items()}
            for _ in range(ROUND_COUNT)
        ]
        start_time = time.perf_counter()
        loss = ours().loss
        host_milliseconds = 1000 * (time.perf_counter() - start_time)  # if this is the whole step, the GPU waits
        if not loss >= 0:
            raise RuntimeError("A step was skipped, so the timing is invalid.")
        if self.kernel_times:
            self.print_kernel_times(ours)
        times = {name: sorted(round(round_times[name], 3) for round_times in rounds) for name in steps}
        return {
            "ms": times,
            "speedup_over": {name: median(times[name]) / median(times["ours"]) for name in stock},
            "first_five_steps_s": warmup_seconds,
            "our_host_ms": host_milliseconds,
        }

    def compare_steps(self) -> dict[str, Any]:
        """Time one child of `paper-2020`. Our step includes reading and writing the bank."""
        results: dict[str, Any] = {"params": count_params(self.child), "bf16": self.trainer.bf16}
        for batch_size in self.batch_sizes:
            results[f"batch {batch_size}"] = self.compare_implementations(
                self.make_product_step(create_bank(self.recipe, 0, self.device), self.child, batch_size),
                eager=self.make_stock_step(self.child, self.recipe, batch_size, compiled=False),
                compiled=self.make_stock_step(self.child, self.recipe, batch_size, compiled=True),
            )
        return results

    def list_mobile_networks(self) -> dict[str, Architecture]:
        """Return the whole default backbones and then random children, by chromosome."""
        names = [name.partition(".")[0] for name in AUTO_NAMES]
        image = Shape(*self.shape) if self.tiny else MOBILE_IMAGE
        resolutions = [side for side in RESOLUTIONS if side <= image.height] or [image.height]
        changes = {"space.kind": "mobile", "space.backbones": names, "space.resolutions": resolutions}
        space = make_space(change_settings(Settings(), changes), image, CLASS_COUNT)
        networks: dict[str, Architecture] = {
            f"{name},{image.height}": BACKBONES[name]._replace(image=image, classes=CLASS_COUNT) for name in names
        }
        while len(networks) < len(names) + MOBILE_CHILD_COUNT:
            child = space.decode_chromosome(chromosome := space.sample_chromosome(self.random))
            if count_macs(child) <= MAX_MOBILE_MACS:
                networks[space.format_chromosome(chromosome)] = child
        return networks

    def compare_mobile_step(self, name: str, child: Architecture, compiled: bool) -> dict[str, Any]:
        recipe = change_settings(self.settings, {"retrain.optimizer": "adamw"}).retrain
        make_stock_step = partial(self.make_stock_step, child, recipe, self.batch_sizes[0])
        stock = {"eager": make_stock_step(False)} | ({"compiled": make_stock_step(True)} if compiled else {})
        result = self.compare_implementations(self.make_standalone_step(child, recipe, self.batch_sizes[0]), **stock)
        times = ", ".join(f"{side} {median(values):.2f} ms" for side, values in result["ms"].items())
        print(f"{name}: {times}, our host time {result['our_host_ms']:.2f} ms", flush=True)
        return result | {"macs": count_macs(child), "engine": type(self.trainer.get_engine(child)).__name__}

    def compare_mobile_steps(self) -> dict[str, Any]:
        """Time whole backbones and random children with AdamW, against eager PyTorch."""
        networks = list(self.list_mobile_networks().items())[-1 if self.tiny else 0 :]
        results = {name: self.compare_mobile_step(name, child, compiled=False) for name, child in networks}
        speedups = [result["speedup_over"]["eager"] for result in results.values()]
        return {"networks": results, "geometric_mean_speedup": geometric_mean(speedups), "min_speedup": min(speedups)}

    def compare_compiled_mobile_step(self) -> dict[str, Any]:
        """Time the first whole backbone against `torch.compile` too."""
        name, child = next(iter(self.list_mobile_networks().items()))
        return {name: self.compare_mobile_step(name, child, compiled=True)}

    def time_new_children(self) -> dict[str, Any]:
        """Return the overhead in seconds of a new child's first three steps, including its bank allocation."""
        bank, batch_size, overheads = create_bank(self.recipe, 0, self.device), self.batch_sizes[0], []
        self.time_step(self.make_product_step(bank, self.child, batch_size), 3)
        for child in [self.sample_child() for _ in range(ROUND_COUNT)]:
            start_time = time.perf_counter()
            self.time_step(step := self.make_product_step(bank, child, batch_size), 3)
            overheads.append(time.perf_counter() - start_time - 3 * self.time_step(step, self.steps_per_round))
        return {"seconds": overheads}

    def time_generations(self) -> dict[str, Any]:
        """Time two generations of `paper-2020`, with augmentation and scoring."""
        dataset = DatasetInfo(name="noise", digest="", shape=self.shape, classes=tuple(map(str, range(CLASS_COUNT))))
        search = create_search(self.settings, dataset, LocalExecutor(self.trainer))
        state, milestones = search.state, filter(None, search.run())
        seconds = [self.time_step(lambda: next(milestones)) for _ in range(2)]
        if failures := [child.failure for child in state.history if child.failure]:
            raise RuntimeError(f"A child failed, so the timing is invalid: {failures[0]}.")
        hours = fmean(seconds) * self.recipe.generations / 3600
        return {"seconds": seconds, "steps": state.steps, "estimated_hours_for_the_search": hours}


def main() -> None:
    parts = {
        "correctness": Benchmark.check_correctness,
        "new_child": Benchmark.time_new_children,
        "generation": Benchmark.time_generations,
        "mobile": Benchmark.compare_mobile_steps,
        # Last, because torch.compile takes minutes
        "mobile_compiled": Benchmark.compare_compiled_mobile_step,
        "step": Benchmark.compare_steps,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a smoke test, whose timings are not meaningful")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--kernel-times", action="store_true", help="print each kernel's time in our timed steps")
    parser.add_argument("--seed", type=int, default=0, help="seed of the children and the images")
    parser.add_argument("--json", type=Path, help="also write the results here, after each part")
    arguments = parser.parse_args()
    try:
        benchmark = Benchmark(choose_device(arguments.device), arguments.tiny, arguments.seed, arguments.kernel_times)
    except InputError as error:
        parser.error(str(error))
    results: dict[str, Any] = {"hardware": describe_hardware(benchmark.device), "torch": torch.__version__}
    results |= {"cuda": torch.version.cuda, "tiny": arguments.tiny, "seed": arguments.seed}
    print(results)
    for part in arguments.only:
        benchmark.random.seed(f"{arguments.seed} {part}")
        results[part] = parts[part](benchmark)
        print(part, json.dumps(results[part]), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))
    if not results.get("correctness", {"passed": True})["passed"]:
        sys.exit(f"{benchmark.device} differs from the CPU by more than the tolerance.")


if __name__ == "__main__":
    main()
