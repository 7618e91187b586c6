"""Compare `eblock run --minutes` with its best founder, with whole pretrained backbones and with Optuna.

    python benchmarks/search_quality.py --data flowers.zip trash.zip cifar100-sample.npz

A cell is one arm on one data set, budget and seed. Each finished cell is a line of --results, and is not repeated,
so the command can be interrupted. Every arm has the `cpu` profile's recipe and the data's mirroring, and selects on
validation images. The arms are timed, so the machine must be otherwise idle.
"""

import argparse
import itertools
import json
import math
import os
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from optuna_search import run_optuna_search

from pipeline import steps
from pipeline.analysis.accuracy import compute_accuracy
from pipeline.architecture import count_macs, count_params
from pipeline.data import prepare
from pipeline.engines.selection import describe_hardware
from pipeline.experiments.baselines import add_baselines
from pipeline.experiments.retraining import Retraining, create_retrain_plan
from pipeline.runtime.clock import read_clock
from pipeline.search import create_search
from pipeline.settings import SettingsOverrides, change_settings
from pipeline.training.executor import create_local_executor
from pipeline.training.timing import Deadline

PROFILE = "cpu"
BUDGETS = ("budget.macs=15M", "budget.macs=5M budget.params=100k")
ARMS = {
    "ours": "Our run",
    "founder": "Our best founder, with all the time",
    "backbone": "The best whole backbone, stock PyTorch",
    "backbone-2x": "The same at twice the MACs",
    "optuna": "Optuna, stock PyTorch, twice the time",
}
Cell = dict[str, Any]


class Comparison:
    """The arms of one data set, budget and seed."""

    def __init__(self, source: str, changes: str, seed: int, minutes: float) -> None:
        self.source, self.changes, self.seed, self.minutes = source, changes, seed, minutes
        settings = SettingsOverrides.read(PROFILE, changes, seed).resolve_settings(PROFILE)
        self.data = prepare(source, settings.data)
        self.search = create_search(settings, self.data, create_local_executor(self.data, settings))

    def run_ours(self) -> Cell:
        """Run the whole command in a temporary store, unless MLFLOW_TRACKING_URI is set.

        It trains one network to the end, as the other arms do.
        """
        import mlflow

        with tempfile.TemporaryDirectory() as store, patch.dict(os.environ):
            if "MLFLOW_TRACKING_URI" not in os.environ:
                os.environ["MLFLOW_TRACKING_URI"] = uri = f"sqlite:///{store}/mlflow.db"
                experiment_id = mlflow.MlflowClient(uri).create_experiment("search quality", f"{store}/artifacts")
                os.environ["MLFLOW_EXPERIMENT_ID"] = experiment_id
            changes = f"{self.changes} retrain.seeds=1 retrain.baselines=none"
            options = {"params": PROFILE, "set": changes, "seed": self.seed, "device": "cpu"}
            result = steps.run(data=self.source, minutes=self.minutes, **options)
        names = "chromosome", "macs", "param_count", "test_accuracy", "children", "best_founder"
        return {name: result[name] for name in names}

    def create_retraining(self, chromosome: str, changes: Cell, deadline: Deadline | None = None) -> Retraining:
        settings = change_settings(self.search.settings, {"retrain.seeds": 1} | changes)
        plan = create_retrain_plan(settings, self.search.state.data, {"": chromosome}, "child", self.search.pretrained)
        return Retraining(plan, {}, create_local_executor(self.data, settings), deadline)

    def train_network(self, chromosome: str, minutes: float, kernels: bool) -> Cell:
        task = self.create_retraining(chromosome, {"kernels": kernels}, Deadline(read_clock() + 60 * minutes))
        deque(task.run(), 0)
        ((candidate, training),) = task.list_started_trainings()
        return {
            "chromosome": chromosome,
            "macs": count_macs(candidate.architecture),
            "param_count": count_params(candidate.architecture),
            "test_accuracy": compute_accuracy(training.tensors["predictions"].numpy(), self.data.split("test").labels),
            "steps": training.step,
        }

    def run_backbone(self, macs_factor: int) -> Cell:
        """The backbone is selected as the `mobilenet` baseline is, and that takes none of its time."""
        limits = {f"budget.{name}": limit for name, limit in self.search.settings.budget.limits.items()}
        limits["budget.macs"] *= macs_factor
        task = self.create_retraining(self.search.space.format_chromosome(self.search.founders[0]), limits)
        add_baselines(task.plan, ["auto"], self.search.latency_function)
        if not any(candidate.role == "mobilenet" for candidate in task.plan.baseline_candidates):
            return {"test_accuracy": None}  # no whole backbone fits
        deque(task.select_baselines(), 0)
        return self.train_network(task.plan.candidates[-1].chromosome, self.minutes, kernels=False)

    def run_optuna(self) -> Cell:
        """Half of its time is the study, and half trains the best trial's network."""
        executor = create_local_executor(self.data, change_settings(self.search.settings, {"kernels": False}))
        end_time = read_clock() + 2 * 60 * self.minutes
        chromosome, trial_count = run_optuna_search(self.search, executor, 60 * self.minutes)
        return self.train_network(chromosome, (end_time - read_clock()) / 60, kernels=False) | {"children": trial_count}

    def run_arm(self, arm: str, our_cell: Cell) -> Cell:
        if arm == "founder":
            return self.train_network(our_cell["best_founder"], self.minutes, kernels=True)
        if arm.startswith("backbone"):
            return self.run_backbone(2 if arm.endswith("2x") else 1)
        return self.run_ours() if arm == "ours" else self.run_optuna()


def read_cells(path: Path, **fields: object) -> list[Cell]:
    cells = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return [cell for cell in cells if fields.items() <= cell.items()]


def compute_missing_cells(options: argparse.Namespace) -> None:
    """`ours` is always computed, and first, because it determines the best founder."""
    for seed, source, budget in itertools.product(options.seeds, options.data, options.budgets):
        key = {
            "data": Path(source).name,
            "budget": budget,
            "seed": seed,
            "minutes": options.minutes,
            "set": options.set,
        }
        for arm in dict.fromkeys(["ours", *options.arms]):
            cells = {cell["arm"]: cell for cell in read_cells(options.results, **key)}
            if arm not in cells:
                comparison = Comparison(source, f"{budget} {options.set}", seed, options.minutes)
                start_time = time.monotonic()
                cell = key | {"arm": arm} | comparison.run_arm(arm, cells.get("ours", {}))
                cell |= {"seconds": round(time.monotonic() - start_time, 1), "torch": torch.__version__}
                cell |= {"instruction_set": torch.backends.cpu.get_cpu_capability()}
                with options.results.open("a") as file:
                    print(json.dumps(cell | {"hardware": describe_hardware(torch.device("cpu"))}), file=file)


def format_mean(samples_by_task: list[list[float]]) -> str:
    """Format the mean over the tasks in percent, with its standard error between seeds."""
    if not (samples_by_task := list(filter(None, samples_by_task))):
        return ""
    text = f"{100 * statistics.fmean(map(statistics.fmean, samples_by_task)):.2f}"
    if min(map(len, samples_by_task)) > 1:
        variance = sum(statistics.variance(samples) / len(samples) for samples in samples_by_task)
        text += f" ± {100 * math.sqrt(variance) / len(samples_by_task):.2f}"
    return text


def list_table_rows(cells: list[Cell]) -> Iterator[list[str]]:
    """A row for each task, and then our lead, paired by task and seed."""
    tasks: dict[str, dict[str, dict[int, float]]] = {}
    for cell in (cell for cell in cells if cell["test_accuracy"] is not None):
        name = f"{cell['data']}, {cell['budget'].replace('budget.', '')}"
        tasks.setdefault(name, {arm: {} for arm in ARMS})[cell["arm"]][cell["seed"]] = cell["test_accuracy"]
    yield ["Test accuracy, % ± s.e.", *ARMS.values()]
    yield ["---"] * (1 + len(ARMS))
    for name, task in tasks.items():
        yield [name, *(format_mean([list(task[arm].values())]) for arm in ARMS)]
    leads = [
        [
            [task["ours"][seed] - accuracy for seed, accuracy in task[arm].items()]
            for task in tasks.values()
            if task[arm]
        ]
        for arm in list(ARMS)[1:]
    ]
    yield ["Our mean lead", "", *map(format_mean, leads)]
    yield ["Our smallest lead", "", *(format_mean([min(arm, key=statistics.fmean, default=[])]) for arm in leads)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", nargs="*", default=[], help="none: only print the table")
    parser.add_argument("--budgets", nargs="+", default=BUDGETS)
    parser.add_argument("--minutes", type=float, default=5.0)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--set", default="", help="settings for all arms")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results" / "search_quality.jsonl")
    options = parser.parse_args()
    compute_missing_cells(options)
    for row in list_table_rows(read_cells(options.results, minutes=options.minutes, set=options.set)):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
