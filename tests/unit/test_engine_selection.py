"""The choice of device and engine on machines unlike this one, which the tests simulate."""

import sysconfig

import pytest
import torch

from pipeline.engines import devices, selection
from pipeline.engines.reference import ReferenceEngine
from pipeline.engines.selection import choose_device, is_out_of_memory, make_engine, uses_bf16
from pipeline.engines.toolchain import find_missing_build_tool
from pipeline.errors import InputError
from pipeline.settings import Settings, change_settings
from tests.engines import EVERY_OPERATION

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
UNTESTED_ACCELERATORS = [("mps", None), ("xpu", None), ("cuda", "7.1")]


@pytest.fixture
def simulate_accelerator(monkeypatch):
    def simulate(device_type, hip_version=None):
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(device_type))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
        monkeypatch.setattr(torch.version, "hip", hip_version)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)

    selection._can_run_triton.cache_clear()
    yield simulate
    selection._can_run_triton.cache_clear()


@pytest.fixture
def simulate_probe(monkeypatch):
    """Run an accelerator's probe on the CPU, and multiply the named results by the given factors."""
    run_probe = devices._run_probe

    def simulate(factors):
        def run_scaled_probe(device):
            results = run_probe(CPU)
            return results if device == CPU else {name: factors.get(name, 1) * results[name] for name in results}

        monkeypatch.setattr(devices, "_run_probe", run_scaled_probe)

    return simulate


@pytest.fixture
def include_directory(monkeypatch, tmp_path):
    """An empty include directory, on a machine whose only program is gcc."""
    (tmp_path / "gcc").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    return tmp_path


def test_an_nvidia_gpu_is_the_default(simulate_accelerator):
    simulate_accelerator("cuda")
    assert choose_device() == CUDA
    assert uses_bf16("auto", CUDA)


@pytest.mark.parametrize(("device_type", "hip_version"), UNTESTED_ACCELERATORS)
def test_an_untested_accelerator_is_never_the_default(simulate_accelerator, device_type, hip_version):
    simulate_accelerator(device_type, hip_version)
    assert choose_device() == choose_device("auto") == CPU


@pytest.mark.parametrize(("device_type", "hip_version"), UNTESTED_ACCELERATORS)
def test_a_named_accelerator_that_matches_the_cpu_runs_the_reference_engine_in_fp32(
    simulate_accelerator, simulate_probe, device_type, hip_version
):
    simulate_accelerator(device_type, hip_version)
    simulate_probe({"logits": 1.001})
    device = choose_device(device_type)
    assert device.type == device_type
    assert not uses_bf16("auto", device)
    assert isinstance(make_engine(EVERY_OPERATION, device, bf16=True, kernels=True), ReferenceEngine)


@pytest.mark.parametrize("factor", [1.2, torch.nan])
@pytest.mark.parametrize("name", ["logits", "gradients", "BN statistics", "predictions"])
def test_a_named_accelerator_with_wrong_results_is_refused(simulate_accelerator, simulate_probe, name, factor):
    simulate_accelerator("mps")
    simulate_probe({name: factor})
    with pytest.raises(InputError, match=f"--device mps computes {name} that differ"):
        choose_device("mps")


def test_a_named_accelerator_that_raises_is_refused(simulate_accelerator):
    simulate_accelerator("meta")  # its tensors have no data to copy back
    with pytest.raises(InputError, match="--device meta cannot run a training step"):
        choose_device("meta")


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_the_cpu_kernels_run_on_linux_only(monkeypatch, platform):
    monkeypatch.setattr(selection, "sys", type("Sys", (), {"platform": platform}))
    assert isinstance(make_engine(EVERY_OPERATION, CPU, bf16=False, kernels=True), ReferenceEngine)


def test_a_compiler_and_python_headers_satisfy_triton(include_directory):
    (include_directory / "Python.h").touch()
    assert find_missing_build_tool() is None


def test_a_missing_compiler_in_cc_is_not_replaced_by_gcc(include_directory, monkeypatch):
    monkeypatch.setenv("CC", "missing-cc")
    assert find_missing_build_tool() == "a C compiler (missing-cc)"


def test_missing_python_headers_select_the_reference_engine_with_a_warning(simulate_accelerator, include_directory):
    pytest.importorskip("triton")
    simulate_accelerator("cuda")
    with pytest.warns(UserWarning, match=r"Python\.h"):
        assert isinstance(make_engine(EVERY_OPERATION, CUDA, bf16=True, kernels=True), ReferenceEngine)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError(),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 85684224 bytes."),
        RuntimeError("MPS backend out of memory (MPS allocated: 17.03 GiB)"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("std::bad_alloc"),
        RuntimeError("bad allocation"),
    ],
    ids=repr,
)
def test_each_platforms_allocation_failure_is_out_of_memory(error):
    assert is_out_of_memory(error)


def test_a_real_allocation_failure_is_out_of_memory():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(raised.value)


@pytest.mark.parametrize("error", [RuntimeError("an illegal memory access"), ValueError("out of memory")], ids=repr)
def test_other_errors_are_not_out_of_memory(error):
    assert not is_out_of_memory(error)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"space.kind": "elastic"}, True),
        ({"space.kind": "mobile"}, False),
        ({"space.kind": "mobile", "gpu_kernels": True}, True),
    ],
)
def test_only_kernels_that_have_run_on_a_gpu_are_the_default(monkeypatch, changes, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: selection.HOPPER_CAPABILITY)
    assert selection.should_use_kernels(change_settings(Settings(), changes), torch.device("cuda")) == expected
