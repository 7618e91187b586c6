"""Time the product's training step against the best stock PyTorch set-up, alternating the two in one run.

    python benchmarks/train_step.py [--only TEXT ...] [--quick] [--compile] [--cpu-time] [--json FILE]

Images are random, as speed does not depend on them.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from random import Random
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline.architecture import Architecture, count_macs
from pipeline.engines.selection import describe_hardware, uses_bf16
from pipeline.models.bank import Bank
from pipeline.models.module import Network
from pipeline.models.pretrained import AUTO_NAMES
from pipeline.runtime.allocator import retain_freed_memory
from pipeline.settings import Budget, Objective, Settings, SpaceSettings
from pipeline.spaces import Chromosome, Space, make_space
from pipeline.spaces.constrained import ConstrainedSpace
from pipeline.training.batches import BatchLoader
from pipeline.training.executor import create_bank
from pipeline.training.scoring import SCORING_BATCH_SIZE
from pipeline.training.standalone import StandaloneStore, TrainingJob, initialize_training
from pipeline.training.trainer import Trainer

CPU = torch.device("cpu")
CLASS_COUNT = 10
LEARNING_RATE = 0.01
RECIPE = Settings().search
PAPER_SPACE = SpaceSettings(kind="ops", depth=12, growth=(16,))
SMALL_SPACE = SpaceSettings(kind="elastic", depth=5, growth=(4, 8, 12, 16, 24, 32))
BACKBONE_NAMES = tuple(name.partition(".")[0] for name in AUTO_NAMES)
MOBILE_RESOLUTIONS = 32, 64, 96, 128, 176

Step = Callable[[], object]
Clock = Callable[[], float]


class Case(NamedTuple):
    space: SpaceSettings = SMALL_SPACE
    macs: int | None = 15_000_000
    image: tuple[int, int, int] = (32, 32, 3)
    batch_size: int = 64
    precision: str = "auto"
    sample_count: int = 3  # each gives one ratio
    child_count: int = 1  # per sample; several alternate on the bank
    round_count: int = 7
    predicts: bool = False
    chromosome: str | None = None  # in place of random samples


class Setup(NamedTuple):
    """One way to run the stock modules."""

    bf16: bool
    channels_last: bool
    compiled: bool = False


def change_space(space: SpaceSettings, **changes: Any) -> SpaceSettings:
    return SpaceSettings(**space.model_dump() | changes)


def make_mobile_case(resolution: int, **fields: Any) -> Case:
    space = SpaceSettings(kind="mobile", backbones=BACKBONE_NAMES, resolutions=(resolution,))
    return Case(space, image=(resolution, resolution, 3), round_count=3, sample_count=4)._replace(**fields)


DEFAULT_SETUP = Setup(uses_bf16("auto", CPU), channels_last=True)
LARGE_CASE = Case(PAPER_SPACE, macs=None, round_count=3)
CASES = {
    **{f"mobile {resolution}": make_mobile_case(resolution) for resolution in MOBILE_RESOLUTIONS},
    **{f"backbone {name}": make_mobile_case(176, chromosome=f"{name},176") for name in BACKBONE_NAMES},
    "scoring mobile": make_mobile_case(128, batch_size=SCORING_BATCH_SIZE, predicts=True),
    "paper growth 16": LARGE_CASE,
    "paper growth 18": LARGE_CASE._replace(space=change_space(PAPER_SPACE, growth=18)),
    "paper all 3x3": LARGE_CASE._replace(space=change_space(PAPER_SPACE, operations=5), sample_count=1),
    "paper all depthwise": LARGE_CASE._replace(space=change_space(PAPER_SPACE, operations=(6, 7, 8)), sample_count=1),
    "wired": LARGE_CASE._replace(space=SpaceSettings(kind="wired", depth=6)),
    "elastic": Case(sample_count=12),
    "elastic changing child": Case(sample_count=2, child_count=8, round_count=3),
    "elastic all 3x3": Case(change_space(SMALL_SPACE, operations=(0, 5))),
    "elastic all depthwise": Case(change_space(SMALL_SPACE, operations=(0, 6, 7, 8))),
    "elastic fp32": Case(precision="fp32"),
    "elastic one channel": Case(image=(28, 28, 1)),
    "elastic odd sizes": Case(image=(29, 35, 3), batch_size=37),
    "elastic 64x64": Case(image=(64, 64, 3)),
    "elastic predict": Case(batch_size=SCORING_BATCH_SIZE, predicts=True),
}
HEADLINES = {
    "mobile children and backbones": [name for name in CASES if name.startswith(("mobile", "backbone"))],
    "paper's size": ["paper growth 16", "paper growth 18"],
    "cpu-elastic profile's size": ["elastic"],
}
START_UP_CASES = {
    "paper's size": LARGE_CASE._replace(chromosome="1,2,3,4,5,6,7,8,1,3,5,7"),
    **{f"{name},176": CASES[f"backbone {name}"] for name in (BACKBONE_NAMES[0], BACKBONE_NAMES[2])},
}


def make_random_batch(case: Case) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(case.batch_size, *case.image, generator=generator)
    return images, torch.randint(CLASS_COUNT, (case.batch_size,), generator=generator)


def make_stock_step(case: Case, child: Architecture, setup: Setup) -> Step:
    """The stock step has no bank, no gradient clipping and no check of the loss."""
    layout = torch.channels_last if setup.channels_last else torch.contiguous_format
    network: Any = Network(child).to(memory_format=layout).train(not case.predicts)
    optimizer = torch.optim.SGD(
        network.parameters(),
        LEARNING_RATE,
        RECIPE.momentum,
        weight_decay=RECIPE.weight_decay,
        nesterov=True,
        fused=True,
    )
    network = torch.compile(network) if setup.compiled else network
    images, labels = make_random_batch(case)
    images = images.permute(0, 3, 1, 2).contiguous(memory_format=layout)

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=setup.bf16), torch.set_grad_enabled(not case.predicts):
            logits = network(images).float()
        if not case.predicts:
            optimizer.zero_grad()
            functional.cross_entropy(logits, labels, label_smoothing=RECIPE.label_smoothing).backward()
            optimizer.step()

    return step


def make_stock_steps(case: Case, children: Sequence[Architecture], setup: Setup) -> Step:
    steps = [make_stock_step(case, child, setup) for child in children]
    return lambda: [step() for step in steps]


def make_product_steps(case: Case, children: Sequence[Architecture]) -> Step:
    """`Trainer.run_step` on each child. Several `children` share the bank, and get a new engine at every step."""
    images, labels = make_random_batch(case)
    data = {"train": (np.zeros(images.shape, np.uint8), labels.numpy())}
    batches = BatchLoader(data, [0] * case.image[2], [1] * case.image[2], CPU)
    trainer = Trainer(batches, Settings.model_validate({"precision": case.precision}))
    store: Bank | StandaloneStore = StandaloneStore(initialize_training(TrainingJob(children[0], RECIPE, 1, 0)), RECIPE)
    if len(children) > 1:
        store = create_bank(RECIPE, 0, CPU)
        store.allocate_entries(children)
    if case.predicts:
        return partial(trainer.get_engine(children[0]).predict, *store.read_parameters(children[0]), images)

    def run_steps() -> None:
        for child in children:
            if len(children) > 1:
                trainer.get_engine.cache_clear()
            if not trainer.run_step(store, child, images, labels, RECIPE, LEARNING_RATE).loss >= 0:
                raise RuntimeError("A step was skipped, so the timing is invalid.")

    return run_steps


def time_step(step: Step, clock: Clock = time.perf_counter) -> float:
    start_time = clock()
    step()
    return clock() - start_time


def time_alternately(implementations: Sequence[Step], round_count: int, clock: Clock) -> list[float]:
    """Return the median seconds of each of `implementations`, after one warm-up round."""
    times = [[time_step(implementation, clock) for implementation in implementations] for _ in range(round_count + 1)]
    return [median(column) for column in zip(*times[1:], strict=True)]


def find_fastest_setup(case: Case, child: Architecture, compiled: bool, clock: Clock) -> Setup:
    """Return the fastest stock set-up for `child`. If the case uses bf16, fp32 is also a candidate."""
    precisions = (True, False) if uses_bf16(case.precision, CPU) else (False,)
    setups = [Setup(bf16, channels_last, compiled) for bf16 in precisions for channels_last in (True, False)]
    if compiled:
        return setups[0]
    seconds = time_alternately([make_stock_step(case, child, setup) for setup in setups], case.round_count // 2, clock)
    return setups[seconds.index(min(seconds))]


def sample_children(case: Case, seed: int) -> tuple[Space, list[list[Chromosome]]]:
    """Return the case's space, and the chromosomes of each of its samples."""
    space = make_space(Settings(space=case.space), case.image, CLASS_COUNT)
    if case.chromosome:
        return space, [[space.split_genes(case.chromosome)]]
    constrained_space, random = (
        ConstrainedSpace(space, Budget(macs=case.macs), Objective(), count_macs),
        Random(seed + case.image[0]),
    )
    return space, [
        [constrained_space.sample(random) for _ in range(case.child_count)] for _ in range(case.sample_count)
    ]


def run_case(case: Case, seed: int, compiled: bool, clock: Clock = time.perf_counter) -> dict[str, Any]:
    space, chromosome_sets = sample_children(case, seed)
    samples: list[dict[str, Any]] = []
    for chromosomes in chromosome_sets:
        torch.compiler.reset()  # otherwise it reaches its recompilation limit
        children = [space.decode_proxy(chromosome) for chromosome in chromosomes]
        setup = find_fastest_setup(case, children[0], compiled, clock)
        stock, ours = time_alternately(
            [make_stock_steps(case, children, setup), make_product_steps(case, children)], case.round_count, clock
        )
        samples.append(
            {
                "chromosomes": [space.format_chromosome(chromosome) for chromosome in chromosomes],
                "macs": [count_macs(child) for child in children],
                "stock_setup": ", ".join(key for key, used in setup._asdict().items() if used) or "contiguous",
                "stock_ms": 1000 * stock / len(children),
                "ours_ms": 1000 * ours / len(children),
                "ratio": stock / ours,
            }
        )
    ratio = geometric_mean(sample["ratio"] for sample in samples)
    return {"ratio": ratio, "samples": samples}


def get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure_first_steps(case: Case, implementation: str, cache: str) -> dict[str, float]:
    """In a new process, return the first step's overhead in CPU time, and the peak memory after three steps."""
    os.environ["NUMBA_CACHE_DIR"] = cache
    idle = get_peak_megabytes()
    space, [[chromosome]] = sample_children(case, 0)
    children = [space.decode_chromosome(chromosome)]
    is_stock = implementation == "stock"
    step = make_stock_steps(case, children, DEFAULT_SETUP) if is_stock else make_product_steps(case, children)
    times = [time_step(step, time.process_time) for _ in range(3)]
    return {"start_up_s": times[0] - times[-1], "peak_mb": get_peak_megabytes(), "idle_mb": idle}


def measure_start_up() -> dict[str, dict[str, float]]:
    """Run this before the cases: a process inherits its parent's peak memory. The first process compiles."""
    runs = [(name, implementation) for name in START_UP_CASES for implementation in ("ours", "stock")]
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        return {
            f"{name}, {side}": pool.submit(measure_first_steps, START_UP_CASES[name], side, cache).result()
            for name, side in [(runs[2][0], "ours, compiling"), *runs]
        }


def format_result(name: str, result: dict[str, Any]) -> str:
    stock, ours, ratios = ([sample[key] for sample in result["samples"]] for key in ("stock_ms", "ours_ms", "ratio"))
    setup = " or ".join(sorted({sample["stock_setup"] for sample in result["samples"]}))
    return (
        f"{name:31} stock {median(stock):7.1f} ms  ours {median(ours):6.1f} ms  {result['ratio']:4.2f}x "
        f"({min(ratios):.2f} to {max(ratios):.2f} over {len(ratios)})  stock: {setup}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="cases whose names start with any of these"
    )
    parser.add_argument("--quick", action="store_true", help="one sample of each case, and three rounds")
    parser.add_argument("--compile", action="store_true", help="stock uses torch.compile: minutes for each network")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, for one thread on a busy machine")
    parser.add_argument("--seed", type=int, default=0, help="seed of the chromosomes")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    names = [name for name in ("start-up", *CASES) if any(name.startswith(text) for text in arguments.only)]
    if not names:
        parser.error(f"no case matches. The cases are: start-up, {', '.join(CASES)}")

    versions = {package: version(package) for package in ("torch", "numba")}
    results: dict[str, Any] = {"hardware": describe_hardware(CPU), **versions, "seed": arguments.seed}
    print(results)
    if "start-up" in names:
        names.remove("start-up")
        results["start_up"] = measure_start_up()
        for implementation, figures in results["start_up"].items():
            line = "{:42} start-up {start_up_s:4.1f} s  peak memory {peak_mb:.0f} MB, {idle_mb:.0f} MB of it idle"
            print(line.format(implementation, **figures))
    cases = results["cases"] = {}
    retain_freed_memory()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    for name in names:
        case = CASES[name]._replace(sample_count=1, round_count=3) if arguments.quick else CASES[name]
        cases[name] = run_case(case, arguments.seed, arguments.compile, clock)
        print(format_result(name, cases[name]), flush=True)
    means = results["geometric_means"] = {}
    for size, members in HEADLINES.items():
        if ratios := [sample["ratio"] for name in members if name in cases for sample in cases[name]["samples"]]:
            means[size] = geometric_mean(ratios)
            print(f"{size}: {means[size]:.2f}x, the geometric mean over {len(ratios)} chromosomes")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
