"""`CudaEngine` against `ReferenceEngine`. Without a GPU, Triton's interpreter runs the same kernels in fp32."""

import math
import os
import sys
from functools import partial

import pytest
import torch

from pipeline.architecture import DenseArchitecture, Layer, Shape
from pipeline.models.parameters import get_named_views, initialize_statistics
from tests.engines import (
    CASES,
    EMPTY_BLOCKS,
    EVERY_OPERATION,
    WIDE_AND_STRIDED,
    assert_bf16_is_as_close_as_autocast,
    assert_matches_reference,
    compute_relative_error,
    make_inputs,
    make_inputs_with_relu_margin,
    run_engine,
)
from tests.gpu.mobile import EVERY_MOBILE_UNIT, assert_each_unit_matches_reference
from tests.support import ROOT, Command

triton = pytest.importorskip("triton")

from pipeline.engines.cuda import CudaEngine, batch_norm  # noqa: E402
from pipeline.engines.cuda.passes import KERNELS  # noqa: E402
from pipeline.engines.cuda.tiling import TILES  # noqa: E402

INTERPRETED = triton.knobs.runtime.interpret
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
pytestmark = pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="needs a GPU or the interpreter")
needs_gpu = pytest.mark.skipif(INTERPRETED, reason="needs a CUDA GPU")

SMALL_OPERATIONS = DenseArchitecture(
    Shape(5, 6, 3), 4, 10, (tuple(Layer(n, tuple(range(n)), 18, op, 5) for n, op in enumerate((2, 3, 4, 6, 7), 1)),)
)
# Layer 3 skips layer 1's columns, and the last consumer of the first buffer reads only part of it.
GAPS = DenseArchitecture(
    Shape(6, 5, 1), 3, 9, ((Layer(1, (0,), 4, 4, 5), Layer(2, (0, 1), 70, 4, 3), Layer(3, (0, 2), 7, 5, 9, 2)), ())
)
WIDE = WIDE_AND_STRIDED._replace(blocks=((*WIDE_AND_STRIDED.blocks[0][:2], Layer(3, (0, 2), 70, 7, 17)),))
SMALL_NETWORKS = {"operations": SMALL_OPERATIONS, "gaps": GAPS, "empty blocks": EMPTY_BLOCKS, "linear": CASES["linear"]}
SMALL_NETWORKS |= {name: CASES[name] for name in ("elastic 5", "wired 5")} | {"mobile": EVERY_MOBILE_UNIT}
NETWORKS = SMALL_NETWORKS if INTERPRETED else SMALL_NETWORKS | CASES | {"wide and strided": WIDE}


@pytest.fixture(autouse=True)
def use_full_precision(monkeypatch, request):
    """Use tf32x3 products. They need several times the shared memory of bf16, so they get smaller tiles."""
    if "bf16" not in request.node.name:
        monkeypatch.setenv("TRITON_F32_DEFAULT", "tf32x3")
        for key, tile in TILES.items():
            monkeypatch.setitem(
                TILES, key, tile._replace(columns=min(tile.columns, 128), depth=min(tile.depth, 16), stages=1)
            )


@pytest.fixture(autouse=True)
def patch_interpreter_comparisons(monkeypatch):
    """Triton 3.9's interpreter gives a comparison its operands' type, and then rejects it as a mask."""
    if INTERPRETED:
        from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

        binary_op = InterpreterBuilder.binary_op

        def binary_op_with_boolean_result(*arguments):
            result = binary_op(*arguments)
            return TensorHandle(result.data, triton.language.int1) if result.data.dtype == bool else result

        monkeypatch.setattr(InterpreterBuilder, "binary_op", binary_op_with_boolean_result)


@pytest.mark.slow
def test_the_bf16_kernels_compile_for_an_h100_without_warnings_and_fit_its_shared_memory():
    arguments = sys.executable, "-W", "error::UserWarning", "-m", "tests.compile_kernels"
    with Command(*arguments, env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=ROOT) as command:
        shared_memory = command.read_result()
    assert shared_memory.keys() >= {kernel.__name__ for kernels in KERNELS.values() for kernel in kernels if kernel}
    assert max(shared_memory.values()) <= 227 * 1024


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in ("wired 5", "operations"))) for name in NETWORKS]
)
def test_fp32_matches_the_reference_engine_with_nan_in_the_arena(name):
    architecture = NETWORKS[name]
    engine = CudaEngine(architecture, DEVICE, False)
    engine.arena.reserve(2**26).fill_(255)  # NaN
    assert_matches_reference(engine, architecture, *make_inputs_with_relu_margin(architecture, 3))


def test_the_fused_weight_gradients_of_large_mobile_batches_match_the_reference_engine(monkeypatch):
    monkeypatch.setattr("pipeline.engines.cuda.tiling.LARGE_PIXEL_COUNT", 0)
    monkeypatch.setattr("pipeline.engines.cuda.tiling.LARGE_IMAGE_PIXEL_COUNT", 4)
    child = EVERY_MOBILE_UNIT._replace(image=Shape(12, 16, 1), hidden=())
    assert_each_unit_matches_reference(CudaEngine(child, DEVICE, False), child, *make_inputs(child, 2), tolerance=1e-3)


def test_a_bf16_gradient_keeps_a_correction_below_its_precision_and_propagates_nan():
    partial = torch.randn(4096, 8, generator=torch.Generator().manual_seed(0)).bfloat16().to(DEVICE)
    final, sums = torch.empty_like(partial), torch.zeros(batch_norm.REPLICAS.value, 6, 8, device=DEVICE)
    offsets = sums[0, batch_norm.OFFSET.value]
    offsets[:6], offsets.view(torch.int32)[7] = 0.001, 0x7FFFFFFF  # the NaN that CUDA generates
    batch_norm.finalize_gradient[(32,)](partial, partial, final, sums, 1, 1, 1, len(partial), ROWS=128, COLUMNS=16)
    torch.testing.assert_close((final.float() - partial.float()).mean(0), offsets, rtol=0.2, atol=0, equal_nan=True)


@needs_gpu
def test_bf16_is_as_close_to_fp32_as_autocast():
    assert_bf16_is_as_close_as_autocast(partial(CudaEngine, device=DEVICE, bf16=True), NETWORKS.values())


@needs_gpu
def test_graph_replays_use_new_inputs_with_interleaved_engines_and_a_growing_arena():
    engines = {child: CudaEngine(child, DEVICE, False) for child in (SMALL_OPERATIONS, GAPS, EMPTY_BLOCKS)}
    for seed in range(6):
        for child, engine in engines.items():
            assert_matches_reference(engine, child, *make_inputs(child, 5, seed))
        assert engine.arena.graphs[engine][5].backward.graph or seed % 3 == 0
        if seed == 2:
            engine.arena.reserve(len(engine.arena.memory) + 1)


@needs_gpu
def test_graph_replays_of_a_large_batch_match_the_first_launch():
    child = EVERY_OPERATION._replace(image=Shape(32, 32, 3))
    inputs, engine = make_inputs(child, 200), CudaEngine(child, DEVICE, False)
    first, *replays = (run_engine(engine, child, *inputs, device=DEVICE) for _ in range(4))
    assert max(compute_relative_error(replay[name], first[name]) for replay in replays for name in first) < 5e-3


@pytest.mark.parametrize("name", ["stem.operator.weight", "block2_layer2_op6a.norm.bias"])
def test_a_non_finite_weight_propagates_to_the_outputs(name):
    weights, *rest = make_inputs(EMPTY_BLOCKS, 2)
    get_named_views(EMPTY_BLOCKS, weights, initialize_statistics(EMPTY_BLOCKS))[name].view(-1)[-1] = math.nan
    actual = run_engine(CudaEngine(EMPTY_BLOCKS, DEVICE, False), EMPTY_BLOCKS, weights, *rest, device=DEVICE)
    assert not any(actual[part].isfinite().all() for part in ("logits", "gradient", "predicted"))


def test_a_batch_that_overflows_32_bit_offsets_raises_out_of_memory():
    weights, images, _ = (tensor.to(DEVICE) for tensor in make_inputs(EMPTY_BLOCKS, 1))
    engine, statistics = CudaEngine(EMPTY_BLOCKS, DEVICE, False), initialize_statistics(EMPTY_BLOCKS, DEVICE)
    with pytest.raises(torch.OutOfMemoryError, match="more than"):
        engine.predict(weights, statistics, images.expand(2**23, -1, -1, -1))
