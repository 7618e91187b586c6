"""Measured latency for one image: of an exported file in its runtime, or else of the stock PyTorch module."""

import math
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from pipeline.architecture import Architecture
from pipeline.architecture.graph import WEIGHTED_TYPES, get_weight_shape
from pipeline.export.folding import FoldedModel
from pipeline.export.formats import FORMATS, ExportFormat
from pipeline.export.quantization import FIXED_RANGES, QuantizedModel
from pipeline.models.module import Network
from pipeline.settings import Budget

WARMUP_RUNS = 3
TORCH = "torch"
PLACEHOLDER_RANGE = (-4.0, 4.0)


def measure_median_ms(function: Callable[[], object], runs: int) -> float:
    durations = []
    for _ in range(WARMUP_RUNS + runs):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return round(1000 * statistics.median(durations[WARMUP_RUNS:]), 4)


def create_random_model(architecture: Architecture, export_format: ExportFormat) -> FoldedModel | QuantizedModel:
    """Return a model with random weights, which is as fast as a trained one, without building the module."""
    graph, generator = export_format.lower_graph(architecture), torch.Generator().manual_seed(0)
    model = FoldedModel(graph, {}, {})
    for index, node in enumerate(graph):
        if shape := get_weight_shape(graph, node):
            model.weights[index] = (torch.rand(shape, generator=generator) - 0.5) / math.sqrt(math.prod(shape[1:]))
        if node.kind in WEIGHTED_TYPES:  # the biases keep the activations from becoming denormal, which is slow
            model.biases[index] = torch.full([node.output.channels], 0.1)
    if export_format.scheme is None:
        return model
    ranges = torch.tensor([FIXED_RANGES.get(node.kind, PLACEHOLDER_RANGE) for node in graph])
    return QuantizedModel(model, export_format.scheme, ranges)


@torch.inference_mode()
def measure_latency(architecture: Architecture, format_name: str, device: torch.device, runs: int = 11) -> float:
    """Return the median of `runs` runs in milliseconds. A file runs on one CPU thread, and the module on `device`."""
    if format_name == TORCH:
        with torch.random.fork_rng(devices=[]):
            network = Network(architecture).to(device).eval()
        image = torch.ones(1, *architecture.image, device=device).permute(0, 3, 1, 2)
        return measure_median_ms(lambda: network(image).cpu(), runs)
    export_format = FORMATS[format_name]
    export_format.require_installation(f"budget.latency_format={format_name}")
    content = export_format.serialize_model(create_random_model(architecture, export_format), None)
    predict_image = export_format.load_predictor(content)
    return measure_median_ms(partial(predict_image, np.full((1, *architecture.image), 128, np.uint8)), runs)


def choose_latency_format(budget: Budget) -> str:
    """Return `budget.latency_format`, or else an installed format. A memory budget prefers the one that it limits."""
    names = ["tflite-int8", "onnx-int8"] if budget.ram or budget.flash else ["onnx", "tflite"]
    return budget.latency_format or next((name for name in names if FORMATS[name].is_installed), TORCH)


def make_latency_function(budget: Budget, device: torch.device) -> Callable[..., float]:
    return partial(measure_latency, format_name=choose_latency_format(budget), device=device)
