"""Machines with no writable cache directory, or with a long TMPDIR."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.engines.cpu.simd import HAS_FP32

ROOT = Path(__file__).parents[2]
NUMBA_SCRIPT = """
import pipeline.engines.cpu as cpu
from tests.engines import EMPTY_BLOCKS, assert_matches_reference, make_inputs
assert_matches_reference(cpu.NumbaEngine(EMPTY_BLOCKS, False), EMPTY_BLOCKS, *make_inputs(EMPTY_BLOCKS))
print(cpu.__file__)
"""
TRITON_SCRIPT = """
from triton.runtime.cache import get_cache_manager
from pipeline.engines.toolchain import ensure_writable_triton_cache
ensure_writable_triton_cache()
print(get_cache_manager("00").put("entry", "entry.txt"))
"""


def run_script(script, directory, home):
    overrides = ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TRITON_HOME")
    environment = {name: value for name, value in os.environ.items() if name not in overrides}
    environment |= {"HOME": str(home), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", script]
    return Path(subprocess.check_output(command, cwd=directory, env=environment, text=True).strip())


@pytest.fixture
def unwritable_home(tmp_path):
    """A regular file. Unlike permission bits, it also stops root from creating a directory in it."""
    (tmp_path / "home").touch()
    return tmp_path / "home"


@pytest.mark.skipif(not HAS_FP32, reason="this CPU has no AVX2 or FMA")
@pytest.mark.slow
def test_the_cpu_kernels_run_with_a_read_only_install_and_home(tmp_path, unwritable_home):
    package = shutil.copytree(ROOT / "pipeline", tmp_path / "pipeline", ignore=shutil.ignore_patterns("__pycache__"))
    (package / "engines/cpu/__pycache__").touch()
    assert run_script(NUMBA_SCRIPT, tmp_path, unwritable_home).is_relative_to(package)


def test_triton_uses_a_temporary_cache_with_a_read_only_home(tmp_path, unwritable_home):
    pytest.importorskip("triton")
    entry = run_script(TRITON_SCRIPT, tmp_path, unwritable_home)
    assert entry.name == "entry.txt"
    assert not entry.parents[1].exists()


def test_triton_keeps_its_cache_in_a_writable_home(tmp_path):
    pytest.importorskip("triton")
    entry = run_script(TRITON_SCRIPT, tmp_path, tmp_path)
    assert entry.is_relative_to(tmp_path / ".triton")
    assert entry.read_text() == "entry"


def test_a_private_ray_runs_a_task_in_a_private_directory_under_a_long_tmpdir(tmp_path, monkeypatch):
    ray = pytest.importorskip("ray")
    from pipeline.distributed.connection import connect_to_ray, start_private_ray

    (directory := tmp_path / ("t" * 100)).mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    with start_private_ray(1, 0) as address, connect_to_ray(address):
        session_directory = Path(ray.get(ray.remote(lambda: os.environ["TMPDIR"]).remote()))
        assert session_directory.stat().st_mode & 0o777 == 0o700
    assert not session_directory.exists()
