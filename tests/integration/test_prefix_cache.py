"""The reuse of common first layers in scoring, which must never change a result."""

from random import Random

import pytest
import torch

from pipeline.architecture import Shape
from pipeline.engines.base import SharedImages
from pipeline.engines.cpu import NumbaEngine
from pipeline.engines.cpu.simd import HAS_FP32
from pipeline.engines.prefix_cache import PrefixCache
from pipeline.models.bank import Bank
from pipeline.settings import SpaceSettings
from pipeline.spaces import SPACES
from tests.engines import SCRATCH_CHROMOSOME

pytestmark = pytest.mark.skipif(not HAS_FP32, reason="this CPU has no AVX2 or FMA")
IMAGE = Shape(11, 11, 3)
BATCHES = torch.randn(2, 9, *IMAGE, generator=torch.Generator().manual_seed(0))


def sample_relatives(kind):
    """Return networks that each differ from the previous one in at most one gene, other than the resolution."""
    settings = {"resolutions": (11,)} if kind == "mobile" else {"depth": 2}
    space, random = SPACES[kind](SpaceSettings(kind=kind, **settings), IMAGE, 3), Random(0)
    chromosome = space.split_genes(SCRATCH_CHROMOSOME) if kind == "mobile" else space.sample_chromosome(random)
    relatives = []
    while len(relatives) < 10:
        mutant, index = list(chromosome), random.randrange(len(chromosome))
        mutant[index] = random.choice(space.genes[index].choices)
        if not space.find_infeasibility(tuple(mutant)) and space.decode_chromosome(tuple(mutant)) not in relatives:
            chromosome = tuple(mutant)
            relatives.append(space.decode_chromosome(chromosome))
    return relatives


def score_batches(architecture, weights, statistics, cache, loads):
    """Calibrate on the first batch and predict the second. `loads` records each batch that the engine loads."""
    engine, statistics = NumbaEngine(architecture, False), statistics.clone()
    first, second = (
        BATCHES[index]
        if cache is None
        else SharedImages(str(index), BATCHES[index].shape, lambda i=index: loads.append(i) or BATCHES[i], cache)
        for index in range(2)
    )
    return (
        engine.extract_features(weights, statistics, first, True),
        engine.predict(weights, statistics, second),
        statistics,
    )


@pytest.mark.parametrize("capacity_bytes", [100_000, 10**9])
@pytest.mark.parametrize("kind", ["mobile", "elastic"])
def test_cached_results_are_bit_identical_and_the_cache_stays_within_its_capacity(kind, capacity_bytes, monkeypatch):
    monkeypatch.setattr("pipeline.engines.cpu.inference.CHUNK_BYTES_PER_THREAD", 100_000)
    relatives, bank, cache, loads = (
        sample_relatives(kind),
        Bank(0, "he", torch.device("cpu"), 1),
        PrefixCache(capacity_bytes),
        [],
    )
    bank.allocate_entries(relatives)
    for architecture in relatives:
        parameters = bank.read_parameters(architecture)
        expected, actual = (score_batches(architecture, *parameters, each, loads) for each in (None, cache))
        assert all(map(torch.equal, expected, actual))
        assert cache.size_bytes <= capacity_bytes
    assert capacity_bytes < 10**9 or len(loads) < len(relatives)


def test_a_change_of_any_weight_invalidates_the_layers_that_depend_on_it():
    architecture, bank, cache = sample_relatives("mobile")[0], Bank(0, "he", torch.device("cpu"), 1), PrefixCache()
    bank.allocate_entries([architecture])
    weights, statistics = bank.read_parameters(architecture)
    for index in range(0, len(weights), len(weights) // 60):
        weights[index] += 0.5
        expected, actual = (score_batches(architecture, weights, statistics, each, []) for each in (None, cache))
        assert all(map(torch.equal, expected, actual)), index
