"""Inference in cache-sized chunks of images. It skips the first steps if another network has already computed them."""

import hashlib
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.engines.base import Images, load_images
from pipeline.engines.cpu.launch import run_calls
from pipeline.engines.cpu.passes import Pass
from pipeline.engines.cpu.plan import Plan

CHUNK_BYTES_PER_THREAD = 8 * 2**20  # of feature maps; a larger chunk would evict them from the CPU cache
MAX_SNAPSHOT_BYTES = 40 * 1024  # for one image


class Snapshot(NamedTuple):
    """Everything that the later steps need from a prefix of the steps."""

    values: np.ndarray  # of its last output, as [plane, image, byte]
    moments: np.ndarray  # that output's channel table
    statistics: np.ndarray  # the first columns


class Prefix(NamedTuple):
    step_count: int
    output: int
    statistics_end: int
    key: bytes


def _list_prefixes(plan: Plan, weights: Tensor, statistics: Tensor, context: object) -> Iterator[Prefix]:
    """Yield the prefixes whose output is small. A key is a digest of all that can affect the snapshot."""
    digest, weight_start = hashlib.sha256(repr((context, plan.encoding, torch.get_num_threads())).encode()), 0
    for cut in plan.network.cuts:
        digest.update(cut.description + weights[weight_start : cut.weight_end].numpy().tobytes())
        output, weight_start = plan.network.operations[cut.step_count - 1].output, cut.weight_end
        if plan.sizes[output] <= MAX_SNAPSHOT_BYTES:
            key = digest.copy()
            key.update(statistics[:, : cut.statistics_end].numpy().tobytes())
            key.update(bytes([plan.steps[cut.step_count - 1].needs_moments, plan.encodings[output]]))
            yield Prefix(cut.step_count, output, cut.statistics_end, key.digest())


def run_inference(plan: Plan, weights: Tensor, statistics: Tensor, images: Images, calibrate: bool) -> Tensor:
    """Implement `Engine.extract_features`. The result is the same whatever the cache of `images` contains."""
    cache, count = None if isinstance(images, Tensor) else images.cache, images.shape[0]
    prefixes = (
        [] if isinstance(images, Tensor) else list(_list_prefixes(plan, weights, statistics, (images.key, calibrate)))
    )
    hits = [prefix for prefix in prefixes if cache and prefix.key in cache]
    # Every hit is read, so that the shorter prefixes, which more networks share, are not evicted first.
    snapshots = [Snapshot(*cache.read_entry(prefix.key)) for prefix in reversed(hits) if cache]
    first_step, pixels = (hits[-1].step_count, None) if hits else (0, load_images(images))
    misses = [prefix for prefix in prefixes if prefix.step_count > first_step]

    chunk_count = -(-count // (torch.get_num_threads() * max(1, CHUNK_BYTES_PER_THREAD // plan.image_bytes)))
    bounds = np.linspace(0, count, 2 if calibrate else chunk_count + 1).round().astype(int).tolist()
    current = Pass(plan, weights, statistics, int(np.diff(bounds).max()), 1.0 if calibrate else None)
    if hits:
        plan.get_moments(hits[-1].output)[:] = snapshots[0].moments
        statistics.numpy()[:, : hits[-1].statistics_end] = snapshots[0].statistics
    calls, ends = plan.forward_calls if calibrate else plan.inference_calls, [prefix.step_count for prefix in misses]
    segments = [plan.select_calls(calls, *steps) for steps in pairwise([first_step, *ends, len(plan.steps)])]
    outputs, features = [np.empty(plan.get_plane_shape(prefix.output, count), np.uint8) for prefix in misses], []
    for start, end in pairwise(bounds):
        current.bind_images(end - start, None if pixels is None else pixels[start:end])
        if start == 0 and not calibrate:
            run_calls(plan.select_calls(plan.preparation_calls, first_step, len(plan.steps)), current.batch)
        if hits:
            current.get_planes(plan.values, hits[-1].output)[:] = snapshots[0].values[:, start:end]
        for prefix, segment, values in zip(misses, segments, outputs, strict=False):
            run_calls(segment, current.batch)
            values[:, start:end] = current.get_planes(plan.values, prefix.output)
        run_calls(segments[-1], current.batch)
        features.append(current.read_features())
    for prefix, values in zip(reversed(misses), reversed(outputs), strict=True):
        snapshot = Snapshot(
            values, plan.get_moments(prefix.output).copy(), statistics[:, : prefix.statistics_end].numpy().copy()
        )
        if cache is not None:
            cache.write_entry(prefix.key, snapshot)
    return torch.cat(features)
