"""Smoke tests of the speed benchmarks on the CPU, so that they still run when a GPU is available."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_every_part_of_the_gpu_benchmark_reports_results(import_benchmark, monkeypatch, tmp_path):
    path = tmp_path / "results.json"
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--device", "cpu", "--tiny", "--kernel-times", "--json", str(path)])
    with torch.compiler.set_stance("force_eager"):
        import_benchmark("gpu").main()
    results = json.loads(path.read_text())
    assert results["correctness"]["passed"]
    assert len(results["new_child"]["seconds"]) == 5
    assert results["generation"]["steps"] > 0
    assert results["step"]["batch 8"]["speedup_over"].keys() == {"eager", "compiled"}
    assert results["mobile"]["geometric_mean_speedup"] > 0
    assert results["mobile_compiled"]["mobilenetv3_small_050,8"]["speedup_over"].keys() == {"eager", "compiled"}


@pytest.mark.parametrize("name", ["mobile 32", "elastic changing child", "elastic predict"])
def test_a_training_step_case_reports_a_ratio(import_benchmark, name):
    train_step = import_benchmark("train_step")
    case = train_step.CASES[name]._replace(batch_size=2, sample_count=1, round_count=2)
    result = train_step.run_case(case, seed=0, compiled=False)
    assert len(result["samples"][0]["chromosomes"]) == case.child_count
    assert result["ratio"] > 0
