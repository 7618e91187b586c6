"""Each back end's allow-list, and the fallback to `ReferenceEngine`. No kernel is compiled here."""

from collections import namedtuple
from importlib.util import find_spec

import pytest
import torch

from pipeline.architecture import Layer, LayerOptions, OperatorType, Unit, lower_architecture
from pipeline.engines import fused, selection
from pipeline.engines.cpu import NumbaEngine
from pipeline.engines.cpu.simd import HAS_FP32
from pipeline.engines.reference import ReferenceEngine
from tests.engines import CASES, EVERY_OPERATION, MOBILE_CASES, WIDE_AND_STRIDED

CPU = torch.device("cpu")
DEPTHWISE_INDEX = [unit.kind for unit in lower_architecture(EVERY_OPERATION)].index(OperatorType.DEPTHWISE)
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
needs_avx2 = pytest.mark.skipif(not HAS_FP32, reason="this CPU has no AVX2 or FMA")
only_cuda = pytest.mark.parametrize("back_end", [pytest.param("CudaEngine", marks=needs_triton)], indirect=True)


@pytest.fixture(params=[pytest.param("NumbaEngine", marks=needs_avx2), pytest.param("CudaEngine", marks=needs_triton)])
def back_end(request, monkeypatch):
    """The name of a fused engine, which `select_engine` then prefers. `CudaEngine` is built on CPU memory."""
    monkeypatch.setattr(selection, "_can_run_triton", lambda _: request.param == "CudaEngine")
    monkeypatch.setattr(selection, "can_run_numba", lambda _: request.param == "NumbaEngine")
    return request.param


def select_engine(back_end, architecture=EVERY_OPERATION):
    return type(selection.make_engine(architecture, CPU, bf16=back_end == "CudaEngine", kernels=True)).__name__


@pytest.fixture
def change_unit(monkeypatch):
    """Make the allow-list see a changed unit in EVERY_OPERATION, as a future search space might produce it."""

    def change(index, transform):
        units = list(lower_architecture(EVERY_OPERATION))
        units[index] = transform(units[index])
        monkeypatch.setattr(fused, "lower_architecture", lambda _: tuple(units))

    return change


def add_merge_field(record, value):
    """Return a copy of `record` with the new field `merge`, whose default is "concatenate"."""
    original = type(record)
    properties = {name: member for name, member in vars(original).items() if isinstance(member, property)}
    base = namedtuple(
        original.__name__, [*original._fields, "merge"], defaults=[*record._field_defaults.values(), "concatenate"]
    )
    return type(original.__name__, (base,), properties)(*record, value)


def test_the_allow_list_names_only_existing_fields():
    assert fused.KNOWN_UNIT_FIELDS.issubset(Unit._fields)
    assert fused.KNOWN_LAYER_OPTIONS.issubset(LayerOptions._fields)


def test_samples_of_every_search_space_use_the_kernels(back_end, monkeypatch):
    monkeypatch.setattr(selection, "MIN_KERNEL_PIXELS", 0)
    assert {select_engine(back_end, case) for case in CASES.values() if case is not WIDE_AND_STRIDED} == {back_end}


@pytest.mark.parametrize(
    "changes",
    [
        {"layer_options": LayerOptions(dropout=0.1)},
        {"layer_options": LayerOptions("silu")},
        *({"blocks": ((Layer(1, (0,), 4, operation, 4),),)} for operation in (9, 10)),
    ],
)
def test_a_layer_without_a_kernel_falls_back(back_end, changes):
    assert select_engine(back_end, EVERY_OPERATION._replace(**changes)) == "ReferenceEngine"


@pytest.mark.parametrize(
    ("index", "changes"),
    [(1, {"kind": "add"}), (1, {"kernel": (2, 2)}), (-2, {"stride": 2}), (-1, {"norm": True}), (-1, {"kind": "add"})],
)
def test_a_new_operator_or_geometry_falls_back(back_end, change_unit, index, changes):
    change_unit(index, lambda unit: unit._replace(**changes))
    assert select_engine(back_end) == "ReferenceEngine"


@pytest.mark.parametrize("value", ["concatenate", "add"])
def test_a_new_unit_field_falls_back_unless_it_has_its_default(back_end, change_unit, value):
    change_unit(1, lambda unit: add_merge_field(unit, value))
    assert select_engine(back_end) == (back_end if value == "concatenate" else "ReferenceEngine")


@pytest.mark.parametrize("value", ["concatenate", "add"])
def test_a_new_layer_option_falls_back_unless_it_has_its_default(back_end, value):
    architecture = EVERY_OPERATION._replace(layer_options=add_merge_field(LayerOptions(), value))
    assert select_engine(back_end, architecture) == (back_end if value == "concatenate" else "ReferenceEngine")


def test_a_strided_depthwise_convolution_falls_back_only_on_the_gpu(back_end):
    assert select_engine(back_end, WIDE_AND_STRIDED) == (back_end if back_end == "NumbaEngine" else "ReferenceEngine")


@only_cuda
@pytest.mark.parametrize(
    ("index", "changes"),
    [
        pytest.param(0, {"stride": 3}, id="stride that is no power of two"),
        pytest.param(DEPTHWISE_INDEX, {"dilation": 2}, id="dilated depthwise"),
        pytest.param(DEPTHWISE_INDEX, {"kernel": (1, 3)}, id="rectangular depthwise"),
        pytest.param(DEPTHWISE_INDEX + 1, {"norm": True}, id="BN after depthwise"),
        pytest.param(DEPTHWISE_INDEX + 1, {"inputs": (1, DEPTHWISE_INDEX + 1)}, id="concatenated depthwise output"),
        pytest.param(DEPTHWISE_INDEX + 2, {"inputs": (DEPTHWISE_INDEX,)}, id="shared depthwise input"),
    ],
)
def test_a_unit_outside_the_gpu_kernels_preconditions_falls_back(back_end, change_unit, index, changes):
    change_unit(index, lambda unit: unit._replace(**changes))
    assert select_engine(back_end) == "ReferenceEngine"


@only_cuda
def test_samples_of_the_mobile_space_use_the_gpu_kernels(back_end, monkeypatch):
    monkeypatch.setattr(selection, "MIN_KERNEL_PIXELS", 0)
    assert {select_engine(back_end, case) for case in MOBILE_CASES.values()} == {back_end}


@only_cuda
@pytest.mark.parametrize(
    ("suffix", "changes"),
    [
        pytest.param("stem", {"stride": 4}, id="stem that skips pixels"),
        pytest.param("stem", {"bias": True}, id="bias and BN"),
        pytest.param("stem", {"output_activation": "hardsigmoid"}, id="hard sigmoid outside a gate"),
        pytest.param("excite", {"output_activation": "relu"}, id="gate without a hard sigmoid"),
        pytest.param("project", {"output_activation": "relu"}, id="activation of a concatenated map"),
        pytest.param("add", {"output_norm": True}, id="BN after an addition"),
        pytest.param("expand", {"norm": True}, id="BN before an operator"),
    ],
)
def test_a_mobile_unit_outside_the_gpu_kernels_preconditions_is_found(back_end, suffix, changes):
    from pipeline.engines.cuda.support import find_unsupported_mobile_unit

    units = list(lower_architecture(MOBILE_CASES["every mobile operation"]))
    index = next(index for index, unit in enumerate(units) if unit.name.endswith(suffix))
    units[index] = units[index]._replace(**changes)
    assert find_unsupported_mobile_unit(tuple(units)) is units[index]


@needs_avx2
def test_constructing_an_engine_for_an_unsupported_unit_raises_with_its_name():
    with pytest.raises(ValueError, match="NumbaEngine does not support the unit block1_layer1_op9a"):
        NumbaEngine(EVERY_OPERATION._replace(blocks=((Layer(1, (0,), 4, 9, 4),),)), False)


def test_kernels_false_selects_the_reference_engine():
    assert isinstance(selection.make_engine(EVERY_OPERATION, CPU, bf16=False, kernels=False), ReferenceEngine)
