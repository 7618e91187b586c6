"""The `mobile` space on the bf16 kernels. A failed comparison names the first unit that differs."""

from collections import deque
from random import Random

import pytest
import torch

from pipeline.architecture import Shape, count_macs
from pipeline.architecture.backbones import BACKBONES
from pipeline.engines.selection import make_engine
from pipeline.models.parameters import initialize_statistics
from pipeline.records.pretrained import BackboneSource, PretrainedWeights
from pipeline.search import create_search
from pipeline.settings import SpaceSettings
from pipeline.spaces import SPACES
from pipeline.training.executor import LocalExecutor
from pipeline.training.probe import probe_network
from pipeline.training.standalone import TrainingJob
from tests.engines import compute_relative_error, make_inputs
from tests.gpu.mobile import EVERY_MOBILE_UNIT, assert_each_unit_matches_reference
from tests.gpu.trainers import CPU, DATASET, GPU, make_trainer, needs_cuda, sample_children

pytestmark = needs_cuda

BF16_TOLERANCE = 0.02
PASS_COUNT = 3  # launched kernel by kernel, captured, and replayed


def make_cuda_engine(architecture):
    engine = make_engine(architecture, GPU, bf16=True, kernels=True)
    assert type(engine).__name__ == "CudaEngine"
    return engine


def assert_alternating_passes_match(architectures, image_count):
    engines = {architecture: make_cuda_engine(architecture) for architecture in architectures}
    for seed in range(PASS_COUNT + (len(engines) > 1)):  # growing the arena restarts the engines' passes
        for architecture, engine in engines.items():
            print(f"Pass {seed} of network {architectures.index(architecture)}")
            inputs = make_inputs(architecture, image_count, seed)
            assert_each_unit_matches_reference(engine, architecture, *inputs, BF16_TOLERANCE)
    for engine in engines.values():
        graphs = engine.arena.graphs[engine][image_count]
        assert all(runner.graph for runner in (graphs.forward, graphs.backward, graphs.predict))


@pytest.mark.parametrize(("image", "image_count"), [(Shape(13, 18, 3), 7), (Shape(131, 150, 1), 33)])
def test_every_unit_matches_the_stock_modules(image, image_count):
    assert_alternating_passes_match([EVERY_MOBILE_UNIT._replace(image=image)], image_count)


@pytest.mark.parametrize("name", BACKBONES)
def test_a_whole_backbone_matches_the_stock_modules(name):
    assert_alternating_passes_match([BACKBONES[name]._replace(image=Shape(176, 176, 3), classes=10)], 24)


@pytest.mark.parametrize("backbones", [(), tuple(BACKBONES)], ids=["scratch", "backbones"])
def test_alternating_random_children_match_the_stock_modules(backbones):
    settings = SpaceSettings(kind="mobile", backbones=backbones, resolutions=(32, 48, 80))
    space, random = SPACES["mobile"](settings, Shape(70, 90, 3), 10), Random(0)
    children = (space.decode_chromosome(space.sample_chromosome(random)) for _ in range(200))
    assert_alternating_passes_match([child for child in children if count_macs(child) < 2e8][:4], 16)


def test_a_nan_in_the_arena_has_no_effect_and_a_nan_weight_propagates():
    engine, statistics = make_cuda_engine(EVERY_MOBILE_UNIT), initialize_statistics(EVERY_MOBILE_UNIT, GPU)
    weights, images, logit_gradient = (tensor.to(GPU) for tensor in make_inputs(EVERY_MOBILE_UNIT, 7))
    for _ in range(PASS_COUNT):
        engine.arena.memory.fill_(255)
        assert_each_unit_matches_reference(engine, EVERY_MOBILE_UNIT, weights, images, logit_gradient, BF16_TOLERANCE)
    weights[0] = torch.nan
    assert engine.forward(weights, statistics, images, 0.1).isnan().all()
    assert engine.backward(logit_gradient).isnan().any()


def test_the_probe_matches_the_cpu():
    (cpu_trainer, settings), (gpu_trainer, _) = (
        make_trainer(device, f"precision={precision}", "mobile") for device, precision in ((CPU, "fp32"), (GPU, "bf16"))
    )
    for child in sample_children(settings, 3):
        actual, expected = (probe_network(each, child, {}, 200, 0).value for each in (gpu_trainer, cpu_trainer))
        assert actual == pytest.approx(expected, abs=0.05)


def test_features_do_not_depend_on_the_images_memory_format():
    engine, statistics = make_cuda_engine(EVERY_MOBILE_UNIT), initialize_statistics(EVERY_MOBILE_UNIT, GPU)
    weights, images, _ = (tensor.to(GPU) for tensor in make_inputs(EVERY_MOBILE_UNIT, 7))
    planar = images.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)
    assert compute_relative_error(*(engine.extract_features(weights, statistics, x) for x in (planar, images))) == 0


def test_a_probe_search_finds_a_winner_that_learns():
    changes = "precision=auto search.evaluator=probe search.founder=true retrain.optimizer=adamw retrain.crop=0.5"
    trainer, settings = make_trainer(GPU, f"{changes} budget.macs=3M space.resolutions=[32,48]", "mobile")
    # With no tensors, the backbone starts from random weights.
    pretrained = PretrainedWeights(sources={"mobilenetv3_small_050": BackboneSource(name="random", license="none")})
    executor, trainings = LocalExecutor(trainer), {}
    search = create_search(settings, DATASET, executor, pretrained=pretrained)
    deque(search.run(), 0)
    state = search.state
    assert state.settings.search.evaluator == "probe"
    assert not any(child.failure for child in state.history)
    winner = state.make_space().decode_chromosome(state.history[state.winner].chromosome)
    assert type(trainer.get_engine(winner)).__name__ == "CudaEngine"
    deque(executor.run_jobs({"winner": TrainingJob(winner, settings.retrain, 150, 0, final=True)}, trainings), 0)
    assert trainings["winner"].result.value > 0.9
