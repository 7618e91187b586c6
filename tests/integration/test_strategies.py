"""Strategies in other processes."""

import json
import subprocess
import sys

from pipeline.evolution import STRATEGIES
from tests.strategies import ToySpace, create_strategy, run_generations
from tests.support import ROOT


def list_proposals():
    return [run_generations(create_strategy(name, ToySpace()), 6, rescore=True)[0] for name in STRATEGIES]


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout


def test_another_process_makes_identical_proposals():
    output = run_python("-c", "from tests.integration.test_strategies import list_proposals; print(list_proposals())")
    assert output.strip() == str(list_proposals())


def test_the_benchmark_has_zero_regret_on_a_table_that_it_can_exhaust(tmp_path):
    rows = [f"{a} {b},{3 * a + b},{3 * a + b} {3 * a + b}" for a in range(3) for b in range(3) if (a, b) != (1, 1)]
    table = tmp_path / "table.csv"
    table.write_text("\n".join(["genes,accuracy,runs", *rows]))
    regrets = json.loads(run_python("benchmarks/strategies.py", table, "--evaluations", "12", "--seeds", "2", "--json"))
    assert regrets["default"] == regrets["random"] == 0
    assert 0 <= regrets["optuna-tpe"] <= 8
