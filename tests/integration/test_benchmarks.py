"""The scripts behind docs/evidence.md, docs/scaling.md and the CIFAR-10 results, in-process and at a tiny size."""

import importlib
import itertools
import json
import subprocess
import sys
from pathlib import Path

import optuna
import pytest
import torch

from pipeline import steps
from tests.backbones import write_timm_weights
from tests.support import ROOT, download_last_checkpoint, make_small_settings, make_small_settings_text

OPTIMIZE = optuna.Study.optimize

pytestmark = pytest.mark.slow


@pytest.fixture
def run_benchmark(monkeypatch, capsys):
    """Return a function that runs a benchmark on the digits and returns its standard output."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    thread_count = torch.get_num_threads()

    def run_main(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--data", "digits"])
        capsys.readouterr()
        importlib.import_module(name).main()
        return capsys.readouterr().out

    yield run_main
    torch.set_num_threads(thread_count)


def test_export_benchmark_measures_the_memory_estimates():
    command = [sys.executable, ROOT / "benchmarks/export.py", "memory", "--count", "1", "--spaces", "mobile, 80 kB"]
    row = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert all(1 <= ratio <= 1.15 for ratio in row["flash"] + row["ram"])


@pytest.fixture
def run_cifar10(run_benchmark, tmp_path):
    def run_task(task, *options):
        changes = make_small_settings_text("finalists.count=0 retrain.steps=2")
        run_benchmark("cifar10", task, tmp_path, "--device", "cpu", "--set", changes, *options)
        return json.loads((tmp_path / f"{task}.json").read_bytes())

    return run_task


def test_each_ranking_method_scores_every_audited_child(client, run_benchmark, monkeypatch, tmp_path):
    monkeypatch.setattr("bank_ranking.STEPS_PER_CHILD", 25)
    run_id = steps.search(data="digits", params="cpu-elastic", set=make_small_settings())["run_id"]
    audit = Path(client.download_artifacts(steps.audit()["run_id"], "audit.json", tmp_path))
    methods = json.loads(run_benchmark("bank_ranking", audit, download_last_checkpoint(client, run_id)))["methods"]
    assert list(methods) == ["fine_tuning", "audited_children", "random_children"]
    for method in methods.values():
        assert len(method["fitness"]) == 4 and all(0 < fitness <= 1 for fitness in method["fitness"])


def test_the_comparison_computes_only_its_missing_cells(client, run_benchmark, monkeypatch, tmp_path):
    monkeypatch.setattr("pipeline.runtime.clock.read_clock", itertools.count(1, 2).__next__)
    monkeypatch.setattr("search_quality.read_clock", lambda: 0)
    monkeypatch.setattr("optuna_search.measure_step_seconds", lambda *_: 1e9)
    monkeypatch.setattr("optuna.Study.optimize", lambda study, objective, timeout: OPTIMIZE(study, objective, 2))
    path, weights = tmp_path / "cells.jsonl", write_timm_weights("mobilenetv3_small_050", tmp_path)
    changes = (
        f"space.pretrained={weights} space.resolutions=8 retrain.batch_size=4 search.score_images=32 kernels=false"
    )
    options = "--budgets", "budget.macs=0.4M", "--seeds", 0, "--minutes", 1, "--set", changes, "--results", path
    run_benchmark("search_quality", *options, "--arms", "founder")
    table = run_benchmark("search_quality", *options)
    cells = list(map(json.loads, path.read_text().splitlines()))
    assert [cell["arm"] for cell in cells] == ["ours", "founder", "backbone", "backbone-2x", "optuna"]
    ours, founder, backbone, doubled, optuna_cell = cells
    assert founder["chromosome"] == ours["best_founder"] and backbone["test_accuracy"] is None
    assert optuna_cell["macs"] <= 400_000 < doubled["macs"]
    assert f"| Our mean lead |  | {100 * (ours['test_accuracy'] - founder['test_accuracy']):.2f} |  |" in table


def test_the_workers_benchmark_times_both_workloads(run_benchmark, tmp_path):
    path = tmp_path / "workers.json"
    run_benchmark("workers", "--steps", 1, "--rounds", 1, "--set", make_small_settings_text(), "--json", path)
    results = json.loads(path.read_bytes())
    assert [(results[name]["steps"], len(results[name]["seconds_one_and_two"])) for name in ("scratch", "bank")] == [
        (1, 1),
        (4, 1),
    ]


def test_the_cifar10_benchmark_trains_and_tests_the_winner_of_its_search(run_cifar10):
    search, winner = run_cifar10("search"), run_cifar10("winner")
    assert (winner["chromosome"], winner["params"]) == (search["chromosome"], search["params"])
    assert 0 < winner["test_error"] <= 1


def test_a_validation_only_training_reports_no_test_error(run_cifar10):
    result = run_cifar10("founder", "--validation-only", "--params", ROOT / "benchmarks" / "cifar10_muon.yaml")
    assert "validation_error" in result and "test_error" not in result


def test_training_the_winner_needs_a_finished_search(run_cifar10):
    with pytest.raises(SystemExit, match="Run the search first"):
        run_cifar10("winner")
