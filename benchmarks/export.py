"""Measure exported files. Times are median CPU times for one image on one thread, with the files' runs interleaved.

python benchmarks/export.py formats models:/flowers/1       accuracy, size, RAM and latency of each format
python benchmarks/export.py timm mobilenetv3_small_050,160  fp32 ONNX against timm's export at equal MACs
python benchmarks/export.py memory --count 10               the estimates against TensorFlow Lite Micro
"""

import argparse
import bisect
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch

from pipeline import steps
from pipeline.architecture import Architecture, Shape, count_macs, get_backbone
from pipeline.architecture.backbones import BACKBONES
from pipeline.architecture.memory import estimate_flash_bytes, estimate_ram_bytes
from pipeline.data.pixels import DEFAULT_PREPROCESSING
from pipeline.export.formats import FORMATS
from pipeline.export.latency import create_random_model
from pipeline.settings import Settings, SettingsOverrides, change_settings
from pipeline.spaces import make_space
from pipeline.spaces.constrained import ConstrainedSpace
from pipeline.storage.model import ModelMetadata

IMAGE, CLASSES = Shape(192, 192, 3), ("daisy", "dandelion", "roses", "sunflowers", "tulips")
ALL_BACKBONES = f"space.backbones=[{','.join(BACKBONES)}]"
SPACES = {
    "mobile": f"space.kind=mobile {ALL_BACKBONES} budget.macs=15M",
    "mobile, 80 kB": f"space.kind=mobile {ALL_BACKBONES} budget.ram=80kB budget.flash=180kB",
    "elastic": "space.kind=elastic space.depth=4 space.growth=4,8,16 budget.macs=15M",
    "ops": "space.kind=ops space.depth=4 space.growth=8",
    "wired": "space.kind=wired space.depth=5",
}
Row = dict[str, Any]


def time_interleaved(functions: Mapping[str, Callable[[], object]], round_count: int) -> dict[str, float]:
    """Return each function's median time in milliseconds. Each timed call follows one that warms the caches."""
    durations: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            function()
            start_time = time.thread_time()
            function()
            durations[name].append(time.thread_time() - start_time)
    return {name: round(1000 * statistics.median(values), 3) for name, values in durations.items()}


def bind_image(format_name: str, content: bytes, shape: Shape) -> Callable[[], object]:
    image = np.random.default_rng(0).integers(0, 256, (1, *shape), np.uint8)
    return partial(FORMATS[format_name].load_predictor(content), image)


def _start_micro_interpreter(content: bytes, arena_size: int) -> None:
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    Interpreter.from_bytes(content, arena_size=arena_size).invoke()


def runs_in_arena(content: bytes, arena_size: int) -> bool:
    """A child process runs the interpreter, which may crash when its arena is too small."""
    process = multiprocessing.get_context("fork").Process(target=_start_micro_interpreter, args=(content, arena_size))
    process.start()
    process.join()
    return process.exitcode == 0


def measure_arena_bytes(content: bytes, estimate: int) -> int:
    """Return the smallest arena in which TensorFlow Lite Micro runs `content`, rounded up by 0.3% of `estimate`."""
    import tflite_micro.python.tflite_micro.runtime  # noqa: F401  (once, before the forks)

    sizes = [round(estimate * index / 320) for index in range(256, 384)]
    return sizes[bisect.bisect(sizes, False, key=partial(runs_in_arena, content))]


def measure_formats(arguments: argparse.Namespace) -> Iterator[Row]:
    rows, functions = {}, {}
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.formats:
            path = Path(directory) / f"model.{FORMATS[name].container}"
            result = steps.export(arguments.model, format=name, out=path, data=arguments.data)
            keys = "format", "test_accuracy", "module_test_accuracy", "fine_tune_steps", "size_bytes", "ram_bytes"
            rows[name] = {key: result[key] for key in keys}
            functions[name] = bind_image(name, path.read_bytes(), result["input_shape"])
            if name == "tflite-int8":
                rows[name]["micro_arena_bytes"] = measure_arena_bytes(path.read_bytes(), result["ram_bytes"])
    for name, latency_ms in time_interleaved(functions, arguments.rounds).items():
        yield rows[name] | {"latency_ms": latency_ms}


def serialize_architecture(architecture: Architecture, format_name: str) -> bytes:
    metadata = ModelMetadata(
        chromosome="",
        space="",
        architecture=architecture,
        classes=CLASSES,
        mean=(),
        std=(),
        preprocessing=DEFAULT_PREPROCESSING | IMAGE._asdict(),
    )
    return FORMATS[format_name].serialize_model(create_random_model(architecture, FORMATS[format_name]), metadata)


def compare_with_timm(arguments: argparse.Namespace) -> Iterator[Row]:
    """timm's network is the chromosome's backbone, or else the smallest, at the side with the nearest MACs."""
    import timm

    space = make_space(change_settings(Settings(), {"space.kind": "mobile"}), IMAGE, len(CLASSES))
    for chromosome in arguments.chromosomes:
        ours = space.decode_chromosome(space.parse_chromosome(chromosome))
        name = get_backbone(ours) or next(iter(BACKBONES))
        candidates = (space.decode_chromosome(space.parse_chromosome(f"{name},{side}")) for side in range(32, 513, 8))
        theirs = min(candidates, key=lambda network: abs(count_macs(network) - count_macs(ours)))
        image = torch.randn(1, 3, *theirs.image[:2])  # already normalized, while our file converts raw pixels
        network = timm.create_model(name, num_classes=len(CLASSES)).eval()
        program = torch.onnx.export(network, (image,), input_names=["images"], verbose=False)
        assert program is not None
        functions = {key: bind_image(key, serialize_architecture(ours, key), ours.image) for key in FORMATS}
        functions["timm"] = partial(
            FORMATS["onnx"].load_predictor(program.model_proto.SerializeToString()), image.numpy()
        )
        row = {"chromosome": chromosome, "macs": count_macs(ours), "timm_network": f"{name},{theirs.image.height}"}
        times = time_interleaved(functions, arguments.rounds)
        yield row | {"timm_macs": count_macs(theirs)} | {f"{key}_ms": value for key, value in times.items()}


def measure_estimates(arguments: argparse.Namespace) -> Iterator[Row]:
    """Yield for each space the lowest and the highest ratio of an estimate to the real figure."""
    for name in arguments.spaces:
        settings = change_settings(Settings(), SettingsOverrides.read(set=SPACES[name]).options)
        space = make_space(settings, IMAGE, len(CLASSES))
        constrained_space = ConstrainedSpace(space, settings.budget, settings.objective, lambda _: 0.0)
        random, ratios = Random(0), {"flash": [], "ram": []}
        for _ in range(arguments.count):
            network = space.decode_chromosome(constrained_space.sample(random))
            content, ram_bytes = serialize_architecture(network, "tflite-int8"), estimate_ram_bytes(network)
            ratios["flash"].append(round(estimate_flash_bytes(network) / len(content), 3))
            ratios["ram"].append(round(ram_bytes / measure_arena_bytes(content, ram_bytes), 3))
        yield {"space": name} | {cost: [min(values), max(values)] for cost, values in ratios.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    formats, timm, memory = map(commands.add_parser, ["formats", "timm", "memory"])
    formats.set_defaults(measure=measure_formats)
    formats.add_argument("model")
    formats.add_argument("--data")
    formats.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    timm.set_defaults(measure=compare_with_timm)
    timm.add_argument("chromosomes", nargs="+")
    for command in formats, timm:
        command.add_argument("--rounds", type=int, default=300)
    memory.set_defaults(measure=measure_estimates)
    memory.add_argument("--count", type=int, default=10)
    memory.add_argument("--spaces", nargs="+", choices=SPACES, default=list(SPACES))
    arguments = parser.parse_args()
    for row in arguments.measure(arguments):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
