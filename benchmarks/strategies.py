"""Mean regret of each strategy, and of Optuna's TPE, on a table of trained networks.

    python benchmarks/strategies.py TABLE.csv --evaluations 50 --json

The table has a row for each network, with the columns `genes` (integers), `accuracy` and `runs` (each training's
accuracy). An evaluation returns one of a row's runs at random. Regret is the best `accuracy` minus the selected row's.
"""

import argparse
import csv
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import optuna
from threadpoolctl import threadpool_limits

from pipeline.evolution import STRATEGIES, Observation, make_strategy
from pipeline.settings import SearchSettings
from pipeline.spaces import Chromosome, Gene

# The same settings serve every table. The populations are small because the evaluations are few.
SETTINGS = {
    "guided": {"population": 10, "children": 2},
    "regularized": {"population": 10, "children": 1},
    "genetic": {"population": 10},
    "random": {},
}
TUNED_TPE = {"free_repeats": True, "multivariate": True, "n_startup_trials": 5, "gamma": lambda n: max(1, n // 5)}
MAX_PROPOSALS_PER_EVALUATION = 10  # ends a method whose proposals are all free: repeats, or absent from the table


class Regret(NamedTuple):
    mean: float
    standard_error: float


class Table:
    """The table as a search space without a budget or cost features, so every method sees only genes and scores."""

    founders = ()

    def __init__(self, path: Path) -> None:
        with path.open(newline="", encoding="utf-8-sig") as file:
            rows = {tuple(map(int, row["genes"].split())): row for row in csv.DictReader(file)}
        self.accuracy = {genes: float(row["accuracy"]) for genes, row in rows.items()}
        self.runs = {genes: list(map(float, row["runs"].split())) for genes, row in rows.items()}
        self.chromosomes = list(rows)
        self.best = max(self.accuracy.values())
        columns = zip(*rows, strict=True)
        self.genes = tuple(Gene(f"gene{index}", tuple(sorted(set(column)))) for index, column in enumerate(columns))

    def sample(self, random: Random) -> Chromosome:
        return random.choice(self.chromosomes)

    def canonicalize_chromosome(self, chromosome: Chromosome) -> Chromosome:
        return chromosome

    def is_within_budget(self, chromosome: Chromosome) -> bool:
        return True

    def is_near_budget(self, chromosome: Chromosome) -> bool:
        return False

    def is_feasible(self, chromosome: Chromosome) -> bool:
        return chromosome in self.runs

    def compute_features(self, chromosome: Chromosome) -> tuple[()]:
        return ()


def run_strategy(name: str, table: Table, evaluations: int, seed: int) -> Chromosome:
    """Return the strategy's best child. A repeat costs an evaluation; a network that is not in `table` is free."""
    settings = SearchSettings.model_validate({"epochs": 1, "strategy": name, **SETTINGS[name]})
    strategy, noise = make_strategy(settings, table, seed), Random(f"noise {seed}")
    children: list[Chromosome] = []
    remaining_count = evaluations
    while len(children) < MAX_PROPOSALS_PER_EVALUATION * evaluations and (
        proposals := strategy.ask(min(settings.children_per_generation, remaining_count))
    ):
        observations = []
        for chromosome, _ in proposals:
            value = noise.choice(table.runs[chromosome]) if table.is_feasible(chromosome) else None
            observations.append(Observation(len(children), chromosome, value))
            children.append(chromosome)
            remaining_count -= value is not None
        strategy.tell(observations)
    return children[strategy.get_best_indices(1)[0]]


def run_tpe(table: Table, evaluations: int, seed: int, free_repeats: bool = False, **options: Any) -> Chromosome:
    """Return the network with the best mean score. With `free_repeats`, a repeat gets its earlier score."""
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed, **options))
    space = {gene.name: optuna.distributions.CategoricalDistribution(gene.choices) for gene in table.genes}
    noise, scores = Random(f"noise {seed}"), defaultdict(list)
    for _ in range(MAX_PROPOSALS_PER_EVALUATION * evaluations):
        trial = study.ask(space)
        chromosome = tuple(trial.params[name] for name in space)
        if not table.is_feasible(chromosome):
            study.tell(trial, -float("inf"))
            continue
        if not (free_repeats and chromosome in scores):
            scores[chromosome].append(noise.choice(table.runs[chromosome]))
        study.tell(trial, scores[chromosome][-1])
        if sum(map(len, scores.values())) == min(evaluations, len(table.runs)):
            break
    return max(scores, key=lambda chromosome: statistics.fmean(scores[chromosome]))


def measure_regret(
    run_method: Callable[[Table, int, int], Chromosome], table: Table, evaluations: int, seeds: range
) -> Regret:
    regrets = [table.best - table.accuracy[run_method(table, evaluations, seed)] for seed in seeds]
    return Regret(statistics.fmean(regrets), statistics.stdev(regrets) / len(regrets) ** 0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--evaluations", type=int, default=50)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="print each mean regret, and `standard_errors`")
    options = parser.parse_args()
    if options.evaluations < 1 or options.seeds < 2:
        parser.error("give at least 1 evaluation and 2 seeds")
    try:
        table = Table(options.table)
    except (OSError, KeyError, ValueError) as error:
        parser.error(f"{options.table} is not a table of `genes`, `accuracy` and `runs`: {error!r}")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    default = SearchSettings.model_fields["strategy"].default
    methods = {"default" if name == default else name: partial(run_strategy, name) for name in STRATEGIES}
    methods |= {"optuna-tpe": partial(run_tpe, **TUNED_TPE), "optuna-tpe-stock": partial(run_tpe)}
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    regrets = {}
    for name, run_method in methods.items():
        mean, error = regrets[name] = measure_regret(run_method, table, options.evaluations, seeds)
        print(f"{name:18} {mean:.3f} ± {error:.3f}", file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        errors = {name: result.standard_error for name, result in regrets.items()}
        print(json.dumps({name: result.mean for name, result in regrets.items()} | {"standard_errors": errors}))


if __name__ == "__main__":
    with threadpool_limits(1):  # the matrices are too small to benefit from threads
        main()
