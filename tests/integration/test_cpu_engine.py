"""`NumbaEngine` against `ReferenceEngine`."""

import ctypes
import math
import os
import platform
import subprocess
import sys
from functools import partial

import pytest
import torch

from pipeline.architecture import DenseArchitecture, Layer, LayerOptions, Shape
from pipeline.engines.cpu import NumbaEngine
from pipeline.engines.cpu.arena import ARENA
from pipeline.engines.cpu.simd import HAS_BF16, HAS_FP32
from pipeline.engines.reference import ReferenceEngine
from pipeline.models.parameters import get_named_views, initialize_statistics
from tests.engines import (
    BANDED_CASES,
    CASES,
    EMPTY_BLOCKS,
    EVERY_OPERATION,
    MOBILE_CASES,
    WIDE_AND_STRIDED,
    assert_bf16_is_as_close_as_autocast,
    assert_matches_reference,
    compute_relative_error,
    make_inputs,
    make_inputs_with_relu_margin,
    make_inputs_with_shifted_biases,
    run_engine,
)

needs_fp32 = pytest.mark.skipif(not HAS_FP32, reason="this CPU has no AVX2 or FMA")
needs_bf16 = pytest.mark.skipif(not HAS_BF16, reason="this CPU has no AVX-512 BF16")
parametrize_precision = pytest.mark.parametrize(
    "bf16", [pytest.param(False, marks=needs_fp32), pytest.param(True, marks=needs_bf16)]
)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def poisoned_heap():
    """Make glibc fill new allocations with large values, so that every read of uninitialised memory is detected."""
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("this needs glibc")
    m_perturb = -6
    ctypes.CDLL(None).mallopt(m_perturb, 1)
    yield
    ctypes.CDLL(None).mallopt(m_perturb, 0)


@needs_fp32
@pytest.mark.parametrize("case", CASES)
def test_fp32_matches_the_reference_engine(case):
    assert_matches_reference(NumbaEngine(CASES[case], False), CASES[case], *make_inputs(CASES[case]))


@needs_fp32
@pytest.mark.parametrize("case", MOBILE_CASES | BANDED_CASES)
def test_mobile_and_banded_networks_match_the_reference_engine(case):
    architecture = (MOBILE_CASES | BANDED_CASES)[case]
    inputs = make_inputs_with_shifted_biases(architecture)
    assert_matches_reference(NumbaEngine(architecture, False), architecture, *inputs, tolerance=3e-4)


@needs_fp32
@pytest.mark.parametrize("width", [2, 7, 13])
def test_winograd_matches_the_reference_engine_for_each_kernel_and_incomplete_segments(width, monkeypatch):
    monkeypatch.setattr("pipeline.engines.cpu.plan.TRANSFORM_COST", -math.inf)
    layers = tuple(Layer(n, tuple(range(n)), 11, operation, 5) for n, operation in enumerate((2, 3, 4, 5, 11), 1))
    architecture = DenseArchitecture(Shape(5, width, 3), 3, 10, (layers,))
    engine = NumbaEngine(architecture, False)
    assert all(step.segment_width for step in engine.training_plan.steps[1:-1] if step.kernel_width > 1)
    assert_matches_reference(engine, architecture, *make_inputs_with_relu_margin(architecture, 5))


@needs_fp32
@pytest.mark.parametrize("image_count", [3, 5, 11])
def test_small_depthwise_convolutions_match_the_reference_engine_for_incomplete_blocks(set_threads, image_count):
    set_threads(1)
    layers = Layer(1, (0,), 11, 7, 5), Layer(2, (0, 1), 11, 6, 5, 2)
    architecture = DenseArchitecture(Shape(5, 6, 3), 3, 10, (layers,))
    engine, inputs = NumbaEngine(architecture, False), make_inputs_with_relu_margin(architecture, image_count)
    assert sum(step.is_small_depthwise for step in engine.training_plan.steps) == len(layers)
    ARENA.memory[: 2**22].fill(255)  # NaN in the tiles
    assert_matches_reference(engine, architecture, *inputs)


@needs_fp32
@pytest.mark.slow
def test_the_avx512_and_bf16_paths_match_the_reference_engine_under_emulation(tmp_path):
    if HAS_BF16:
        pytest.skip("the other tests run these paths natively")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-m", "tests.emulate_avx512"], check=True, env=environment)


@needs_fp32
@pytest.mark.parametrize("case", ["every mobile operation", "mobilenetv3_small_050"])
def test_dropout_draws_the_reference_engines_masks_and_applies_only_in_training(case):
    architecture = MOBILE_CASES[case]._replace(layer_options=LayerOptions(dropout=0.3))
    inputs, results = make_inputs_with_shifted_biases(MOBILE_CASES[case]), []
    for engine in NumbaEngine(architecture, False), ReferenceEngine(architecture, False):
        torch.manual_seed(0)
        results.append(run_engine(engine, architecture, *inputs))
    assert all(compute_relative_error(results[0][name], results[1][name]) < 1e-3 for name in results[0])


@needs_fp32
@pytest.mark.parametrize(
    "architecture",
    [EVERY_OPERATION, MOBILE_CASES["mobilenetv3_small_050"]._replace(layer_options=LayerOptions(dropout=0.3))],
)
def test_calibration_and_chunked_features_match_the_reference_engine(architecture, monkeypatch):
    monkeypatch.setattr("pipeline.engines.cpu.inference.CHUNK_BYTES_PER_THREAD", 100_000)
    weights, images, _ = make_inputs(architecture, 23)
    results = []
    for engine in NumbaEngine(architecture, False), ReferenceEngine(architecture, False):
        statistics = initialize_statistics(architecture)
        calibrated = engine.extract_features(weights, statistics, images, calibrate=True)
        results.append((calibrated, statistics, engine.extract_features(weights, statistics, images.flip(1))))
    assert all(compute_relative_error(*pair) < 1e-4 for pair in zip(*results, strict=True))


@needs_fp32
@pytest.mark.parametrize("thread_count", [2, 5])
def test_the_thread_count_changes_only_the_rounding_of_a_mobile_network(set_threads, thread_count):
    architecture = MOBILE_CASES["every mobile operation"]
    inputs, results = make_inputs_with_shifted_biases(architecture), []
    for count in 1, thread_count:
        set_threads(count)
        results.append(run_engine(NumbaEngine(architecture, False), architecture, *inputs))
    assert all(compute_relative_error(results[0][name], results[1][name]) < 1e-4 for name in results[0])


@needs_fp32
@pytest.mark.parametrize(("thread_count", "image_count"), [(1, 70), (2, 1), (3, 2), (3, 8)])
def test_any_thread_count_and_batch_size_matches_the_reference_engine(set_threads, thread_count, image_count):
    set_threads(thread_count)
    assert_matches_reference(NumbaEngine(EMPTY_BLOCKS, False), EMPTY_BLOCKS, *make_inputs(EMPTY_BLOCKS, image_count))
    assert torch.get_num_threads() == thread_count


@needs_fp32
def test_variance_has_no_cancellation_error_with_a_large_mean():
    architecture = EMPTY_BLOCKS._replace(image=Shape(16, 16, 1))
    weights, images, _ = make_inputs(architecture, 32)
    statistics = initialize_statistics(architecture)
    stem = get_named_views(architecture, weights, statistics)["stem.operator.weight"]
    stem.zero_()[:, :, 1, 1] = 1
    NumbaEngine(architecture, False).forward(weights, statistics, images + 1000, 1.0)
    assert compute_relative_error(statistics[1, 0], images.var()) < 1e-3


@needs_bf16
def test_bf16_is_as_close_to_fp32_as_autocast(poisoned_heap):
    assert_bf16_is_as_close_as_autocast(partial(NumbaEngine, bf16=True), CASES.values())


@pytest.mark.parametrize("image", [Shape(5, 1, 3), Shape(1, 5, 3)])
def test_reference_bf16_gradient_is_zero_for_taps_that_read_only_padding(poisoned_heap, image):
    architecture = DenseArchitecture(image, 3, 8, ((Layer(1, (0,), 28, 11, 5, 2),),))
    actual = run_engine(ReferenceEngine(architecture, True), architecture, *make_inputs(architecture))
    gradient = get_named_views(architecture, actual["gradient"], actual["statistics"])[
        "block1_layer1_op11a.operator.weight"
    ]
    assert int(gradient.ne(0).any(dim=(0, 1)).sum()) == image.height * image.width


@pytest.mark.parametrize("operation", [1, 2, 3, 4, 5, 6, 7, 8, 11, 12])
def test_reference_fp32_matches_fp64_for_strided_layers_with_few_channels(poisoned_heap, operation):
    for channels in (1, 2, 4, 7, 12):
        architecture = DenseArchitecture(Shape(8, 8, 3), 3, 8, ((Layer(1, (0,), channels, operation, 4, 2),),))
        engine = ReferenceEngine(architecture, False)
        engine.device = "cpu"
        assert_matches_reference(engine, architecture, *make_inputs(architecture, 16), tolerance=1e-3)


@parametrize_precision
def test_results_are_bit_identical_after_nan_fills_the_arena(bf16):
    failed = EVERY_OPERATION._replace(image=Shape(24, 24, 3))
    weights, images, logit_gradient = make_inputs(failed, 16)
    for architecture in (
        EVERY_OPERATION,
        WIDE_AND_STRIDED,
        EMPTY_BLOCKS,
        *MOBILE_CASES.values(),
        *BANDED_CASES.values(),
    ):
        inputs = make_inputs(architecture)
        engine = NumbaEngine(architecture, bf16)
        before = run_engine(engine, architecture, *inputs)
        run_engine(engine, architecture, inputs[0] * math.nan, *inputs[1:])
        run_engine(NumbaEngine(failed, bf16), failed, weights * math.nan, images * math.nan, logit_gradient)
        ARENA.memory.fill(255)  # NaN in either precision, also where the failed child did not reach
        after = run_engine(engine, architecture, *inputs)
        assert all(torch.equal(before[name], after[name]) for name in before)


@parametrize_precision
@pytest.mark.parametrize("non_finite", [math.nan, math.inf])
def test_a_non_finite_weight_propagates_to_the_outputs(bf16, non_finite):
    weights, *rest = make_inputs(EMPTY_BLOCKS)
    for name in get_named_views(EMPTY_BLOCKS, weights, initialize_statistics(EMPTY_BLOCKS)):
        if "running" not in name:
            poisoned = weights.clone()
            get_named_views(EMPTY_BLOCKS, poisoned, initialize_statistics(EMPTY_BLOCKS))[name].view(-1)[-1] = non_finite
            actual = run_engine(NumbaEngine(EMPTY_BLOCKS, bf16), EMPTY_BLOCKS, poisoned, *rest)
            assert not (actual["logits"].isfinite().all() and actual["gradient"].isfinite().all()), name


@needs_fp32
def test_invalid_inputs_raise_before_a_kernel_runs():
    weights, images, _ = make_inputs(EMPTY_BLOCKS)
    engine, statistics = NumbaEngine(EMPTY_BLOCKS, False), initialize_statistics(EMPTY_BLOCKS)
    with pytest.raises(ValueError, match="shapes"):
        engine.forward(weights[:-1], statistics, images, 0.1)
    with pytest.raises(ValueError, match="shapes"):
        engine.predict(weights, statistics, images.permute(0, 3, 1, 2))
    with pytest.raises(ValueError, match="fp32"):
        engine.predict(weights.half(), statistics, images)


@needs_fp32
def test_backward_raises_after_another_engine_used_the_arena():
    weights, images, logit_gradient = make_inputs(EMPTY_BLOCKS)
    engine, statistics = NumbaEngine(EMPTY_BLOCKS, False), initialize_statistics(EMPTY_BLOCKS)
    engine.forward(weights, statistics, images, 0.1)
    NumbaEngine(EMPTY_BLOCKS, False).forward(weights, statistics, images, 0.1)
    with pytest.raises(RuntimeError, match="its own forward"):
        engine.backward(logit_gradient)
