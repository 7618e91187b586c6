"""Choose the GPU kernels' tiles: time every launch of four networks' steps under each candidate.

    python benchmarks/tiles.py [--space mobile] [--json tiles.json]

It prints entries of `TILES` in pipeline/engines/cuda/tiling.py. Values are random: it needs no data set.
"""

import argparse
import json
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from triton.errors import TritonError

from pipeline.architecture import Shape, lower_architecture
from pipeline.architecture.backbones import BACKBONES
from pipeline.engines.cuda.engine import get_arena
from pipeline.engines.cuda.layout import Layout
from pipeline.engines.cuda.passes import Launch, Passes
from pipeline.engines.cuda.tiling import TILES, Tile
from pipeline.models.pretrained import AUTO_NAMES
from pipeline.settings import SpaceSettings
from pipeline.spaces import SPACES
from pipeline.spaces.densenet import make_densenet

IMAGE = Shape(32, 32, 3)
PAPER_NETWORK = SPACES["ops"](SpaceSettings(kind="ops", growth=(18,)), IMAGE, 10).decode_chromosome(
    (1, 2, 3, 4, 5, 6, 7, 8, 1, 3, 5, 7)
)
ELASTIC_NETWORK = SPACES["elastic"](SpaceSettings(depth=6), IMAGE, 10).decode_chromosome(
    (24, 4, 5, 6, 7, 1, 8, 2, 48, 2, 5, 6, 7, 1, 8, 3, 32, 1, 5, 6, 7, 1, 8, 4)
)
# Each network with its batch size
NETWORKS = {
    "dense": [
        (make_densenet(16, 12, IMAGE, 10), 256),
        (ELASTIC_NETWORK, 256),
        (PAPER_NETWORK, 64),
        (PAPER_NETWORK, 512),
    ],
    "mobile": [(BACKBONES[name.partition(".")[0]]._replace(image=Shape(176, 176, 3)), 64) for name in AUTO_NAMES],
}
LAUNCHES_PER_CHUNK = 150
DELAY_CYCLES = 25_000_000  # the GPU idles for this long while the host enqueues a chunk
TILE_ERRORS = TritonError, RuntimeError  # raised by a tile that does not compile or does not fit on the GPU

# fmt: off
DEPTHWISE_TILES = [
    (16, 16, 1), (8, 32, 1), (32, 16, 1, 8), (8, 16, 1, 2), (4, 16, 1, 1), (8, 16, 1), (32, 16, 1), (4, 64, 1),
    (16, 32, 1),
]
MOBILE_DEPTHWISE_TILES = [(16, 16, 4), (16, 16, 2), (8, 32, 4), (8, 16, 4), (8, 16, 4, 2), (16, 32, 2)]
PER_IMAGE_TILES = [(32, 64), (64, 32), (128, 16), (128, 32), (256, 16, 0, 8), (512, 16, 0, 8)]
# A key of TILES uses the longest of these prefixes that it has.
CANDIDATES: dict[str, Sequence[tuple[Any, ...]]] = {
    "compute_conv_output": [
        (64, 128, 64, 4, 3), (64, 128, 64, 4, 2), (64, 128, 64, 4, 1),
        (128, 128, 64, 4, 3), (128, 128, 64, 4, 1), (128, 128, 64, 8, 3),
        (128, 128, 64, 8, 1), (64, 128, 32, 4, 3), (128, 128, 32, 4, 3),
        (128, 128, 32, 8, 4), (128, 128, 32, 4, 1), (32, 128, 64, 2, 1),
    ],
    "compute_conv_input_gradient": [
        (64, 64, 64, 4, 3), (64, 64, 64, 4, 1), (64, 64, 64, 4, 2),
        (128, 64, 64, 4, 3), (128, 64, 64, 8, 3), (64, 32, 64, 4, 3),
        (128, 32, 64, 4, 3), (128, 32, 64, 4, 1), (64, 128, 64, 8, 3),
        (64, 64, 16, 4, 4), (256, 32, 64, 4, 2), (32, 64, 64, 2, 1),
    ],
    "compute_conv_weight_gradient": [
        (64, 128, 64, 4, 3, 3), (64, 128, 64, 4, 3, 2), (64, 64, 64, 4, 3, 4),
        (128, 128, 64, 8, 3, 2), (64, 128, 32, 4, 4, 4), (64, 128, 64, 4, 3, 2, True),
        (64, 256, 32, 4, 3, 2, True), (64, 128, 32, 4, 4, 3, True), (128, 256, 32, 8, 3, 1, True),
        (128, 256, 64, 8, 3, 1, True), (64, 256, 64, 8, 3, 1, True), (64, 128, 32, 4, 3, 6, True),
    ],
    "compute_depthwise_output": DEPTHWISE_TILES,
    "compute_depthwise_input_gradient": DEPTHWISE_TILES,
    "compute_depthwise_weight_gradient": [
        (4, 16, 1, 1, 1, 12), (4, 16, 1, 1, 1, 24), (4, 16, 1, 1, 1, 6),
        (16, 16, 1, 4, 1, 3), (8, 32, 1, 4, 1, 3), (8, 16, 1, 4, 1, 6),
        (2, 16, 1, 1, 1, 24), (2, 32, 1, 1, 1, 12), (4, 32, 1, 4, 1, 6),
        (1, 32, 1, 1, 1, 24), (1, 64, 1, 1, 1, 12),
    ],
    "finalize_gradient": [(64, 64), (32, 64), (128, 64), (128, 32), (64, 128), (128, 128, 0, 8)],
    "compute_pool_output": [(16, 64), (8, 64, 0, 2), (32, 64), (4, 64, 0, 1), (8, 128)],
    "compute_pool_input_gradient": [(64, 64), (32, 64), (128, 64, 0, 8), (128, 32), (32, 128)],
    "compute_conv_output mobile": [
        (64, 64, 64, 4, 3), (128, 64, 64, 4, 1), (64, 32, 64, 4, 4), (128, 128, 64, 4, 1), (128, 64, 64, 4, 3),
        (128, 32, 64, 4, 1),
    ],
    "compute_conv_input_gradient mobile": [
        (64, 64, 64, 4, 3), (32, 64, 64, 2, 1), (64, 32, 64, 4, 3), (64, 32, 64, 4, 1), (128, 32, 64, 4, 3),
        (128, 64, 64, 8, 3),
    ],
    "compute_conv_weight_gradient mobile": [
        (64, 128, 64, 4, 3, 3), (64, 128, 64, 4, 3, 2, True), (64, 256, 32, 4, 3, 2, True),
        (64, 256, 64, 8, 3, 1, True), (64, 128, 64, 8, 3, 2, True), (64, 64, 64, 4, 3, 4),
    ],
    "compute_conv_weight_gradient mobile 1x1 small": [  # not fused, so that they overlap the main stream
        (64, 128, 64, 4, 3, 2), (64, 128, 64, 4, 3, 1), (64, 64, 64, 4, 3, 2), (64, 64, 64, 4, 3, 1),
    ],
    "compute_depthwise_output mobile": MOBILE_DEPTHWISE_TILES,
    "compute_depthwise_input_gradient mobile": MOBILE_DEPTHWISE_TILES,
    "compute_depthwise_weight_gradient mobile": [
        (4, 16, 4, 1, 1, 16), (4, 16, 2, 1, 1, 24), (4, 16, 4, 1, 1, 8), (2, 32, 4, 1, 1, 16), (8, 16, 2, 1, 1, 12),
        (16, 16, 4, 4, 1, 4),
    ],
    "compute_add": [(64, 32), (32, 32), (128, 32), (64, 16), (32, 32, 0, 2)],
    "compute_global_pool_output": PER_IMAGE_TILES,
    "compute_multiply": PER_IMAGE_TILES,
}
# fmt: on
TRIAL_COUNTS = {"dense": 12, "mobile": 6}  # the longest candidate list of each space
DEFAULT_TILES = dict(TILES)

Steps = Sequence[Callable[[], object]]


def list_keys(space: str) -> tuple[list[str], list[str]]:
    """Return the keys of `TILES` to tune for `space`: those of the convolutions' weight gradients come second."""
    keys = [key for key in TILES if ("mobile" in key) == (space == "mobile") and key.startswith(tuple(CANDIDATES))]
    weight_gradient_keys = [key for key in keys if key.startswith("compute_conv_weight_gradient")]
    return [key for key in keys if key not in weight_gradient_keys], weight_gradient_keys


def get_candidates(keys: Sequence[str], trial: int) -> dict[str, Tile]:
    lists = {key: CANDIDATES[max(filter(key.startswith, CANDIDATES), key=len)] for key in keys}
    return {key: Tile(*tiles[trial % len(tiles)]) for key, tiles in lists.items()}


def compile_trial(space: str, trial: int) -> None:
    """Fill Triton's disk cache with the variants of `trial`. No kernel runs, so the memory is never touched."""
    properties = get_arena(torch.device("cuda")).properties
    other_keys, weight_gradient_keys = list_keys(space)
    for weight_trial in (0, trial):
        TILES.update(get_candidates(other_keys, trial) | get_candidates(weight_gradient_keys, weight_trial))
        for network, image_count in NETWORKS[space]:
            layout = Layout(lower_architecture(network))
            passes = Passes(
                layout, image_count, torch.bfloat16, properties, lambda size: torch.empty(size, dtype=torch.uint8)
            )
            for step in passes.build_forward_steps(training=True) + passes.build_backward_steps():
                if isinstance(step, Launch):
                    with suppress(*TILE_ERRORS):
                        step.compile()


def time_steps(steps: Steps) -> list[float]:
    """Return each step's GPU time in milliseconds."""
    times = []
    for step in steps:
        step()
    for start in range(0, len(steps), LAUNCHES_PER_CHUNK):
        chunk = steps[start : start + LAUNCHES_PER_CHUNK]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(chunk) + 1)]
        torch.cuda._sleep(DELAY_CYCLES)
        events[0].record()
        for step, event in zip(chunk, events[1:], strict=True):
            step()
            event.record()
        torch.cuda.synchronize()
        times += [begin.elapsed_time(end) for begin, end in pairwise(events)]
    return times


def measure_tiles(space: str, tiles: dict[str, Tile], device: torch.device) -> dict[str, float]:
    """Return milliseconds by tile key, scaled by batch size so that small batches count too.

    A weight gradient's key includes the input gradient that follows it, because a fused tile computes both.
    """
    TILES.update(tiles)
    arena, costs = get_arena(device), defaultdict[str, float](float)
    for network, image_count in NETWORKS[space]:
        passes = Passes(
            Layout(lower_architecture(network)), image_count, torch.bfloat16, arena.properties, arena.reserve
        )
        passes.packed.normal_(0, 0.1)
        passes.get_view("values", passes.layout.image).normal_()
        passes.get_view("gradient", passes.layout.features).normal_(0, 0.01)
        steps, previous_key = passes.build_forward_steps(training=True) + passes.build_backward_steps(), ""
        try:
            times = time_steps(steps)
        except TILE_ERRORS as error:
            print(f"Skipping a trial: {error}", file=sys.stderr)
            return dict.fromkeys(TILES, math.inf)
        for step, milliseconds in zip(steps, times, strict=True):
            if isinstance(step, Launch):
                is_input_gradient = step.tiling.key.startswith("compute_conv_input_gradient")
                for key in [step.tiling.key] + [previous_key] * is_input_gradient:
                    costs[key] += milliseconds * (256 / image_count) ** 0.75
                previous_key = step.tiling.key
    return costs


def tune_tiles(space: str, device: torch.device) -> dict[str, dict[str, Any]]:
    results, chosen = {}, get_candidates(list_keys(space)[1], 0)
    for keys in list_keys(space):
        trials = [
            measure_tiles(space, chosen | get_candidates(keys, trial), device) for trial in range(TRIAL_COUNTS[space])
        ]
        for key in keys:
            costs = [round(trial[key], 3) for trial in trials]
            if not min(costs):  # no network uses this key
                chosen[key] = DEFAULT_TILES[key]
                continue
            chosen[key] = get_candidates([key], costs.index(min(costs)))[key]
            results[key] = {"tile": chosen[key], "ms_by_trial": costs}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, help="write every candidate's time here")
    parser.add_argument("--space", choices=NETWORKS, default="dense")
    arguments = parser.parse_args()
    space, path = arguments.space, arguments.json
    if not torch.cuda.is_available():
        parser.error("This needs a CUDA GPU.")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        list(pool.map(partial(compile_trial, space), range(TRIAL_COUNTS[space])))
    results = tune_tiles(space, torch.device("cuda"))
    if path:
        path.write_text(json.dumps(results, indent=1))
    for key, result in results.items():
        print(f'    "{key}": Tile{tuple(result["tile"])},  # ms by trial: {result["ms_by_trial"]}')


if __name__ == "__main__":
    main()
