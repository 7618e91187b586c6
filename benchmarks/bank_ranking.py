"""Measure whether further training of a bank improves its ranking of an audit's children.

    python benchmarks/bank_ranking.py audit.json generation-000028.safetensors --data cifar10

The files are artifacts of an audit and of its search. Each method is compared with the audit's stored accuracies.
"""

import argparse
import json
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from random import Random

from pipeline.architecture import Architecture
from pipeline.data import prepare
from pipeline.engines.selection import choose_device, describe_hardware
from pipeline.experiments.audit import correlate_children
from pipeline.models.bank import Bank
from pipeline.records.evaluation import EvaluationResult
from pipeline.records.search import SearchCheckpoint
from pipeline.search import Search
from pipeline.storage.bank import read_bank
from pipeline.storage.results import read_audit_result
from pipeline.training.executor import BankTrainingSpec, Executor, create_bank, create_local_executor
from pipeline.training.standalone import TrainingJob, initialize_training, train_standalone

STEPS_PER_CHILD = 100
LEARNING_RATE_FACTOR = 0.3  # times the search's
RANDOM_CHILD_COUNT = 128


class RankingMethods:
    """Each method starts from the checkpoint's bank, and yields a fitness for each of `children`."""

    def __init__(self, checkpoint: SearchCheckpoint, executor: Executor, children: list[Architecture]) -> None:
        self.checkpoint, self.executor, self.children = checkpoint, executor, children
        self.seed, recipe = checkpoint.state.settings.seed, checkpoint.state.settings.search
        self.recipe = recipe.model_copy(update={"learning_rate": LEARNING_RATE_FACTOR * recipe.learning_rate})

    def _copy_bank(self, architectures: list[Architecture]) -> Bank:
        bank = create_bank(self.recipe, self.seed, self.executor.trainer.device)
        bank.load_entries(self.checkpoint.entries)
        bank.allocate_entries(self.children + architectures)
        return bank

    def score_after_training_bank(self, architectures: list[Architecture]) -> Iterator[EvaluationResult]:
        bank, step_count = self._copy_bank(architectures), STEPS_PER_CHILD * len(self.children)
        spec = BankTrainingSpec(architectures, self.recipe, self.seed, step_count)
        deque(self.executor.train_bank(bank, spec, range(step_count)), 0)
        for _, result in self.executor.score_on_bank(bank, dict(enumerate(self.children)), None, self.seed):
            yield result

    def score_after_fine_tuning(self) -> Iterator[EvaluationResult]:
        """Train each child standalone, from the bank's weights."""
        bank = self._copy_bank([])
        for child in self.children:
            job = TrainingJob(child, self.recipe, STEPS_PER_CHILD, self.seed)
            training = initialize_training(job, bank.read_rows(child)[:1])
            deque(train_standalone(self.executor.trainer, job, training), 0)
            yield training.require_result()

    def sample_random_children(self) -> list[Architecture]:
        space, random = Search(self.checkpoint, self.executor).constrained_space, Random(self.seed)
        return [space.space.decode_proxy(space.sample(random)) for _ in range(RANDOM_CHILD_COUNT)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("audit", type=Path)
    parser.add_argument("bank", type=Path)
    parser.add_argument("--data", default="cifar10")
    arguments = parser.parse_args()
    checkpoint, audited = read_bank(arguments.bank), read_audit_result(arguments.audit).children
    settings, space, device = checkpoint.state.settings, checkpoint.state.make_space(), choose_device()
    data = prepare(arguments.data, settings.data)
    if data.digest != checkpoint.state.data.digest:
        raise SystemExit(f"{arguments.bank} was not trained on --data {arguments.data}.")
    children = [space.decode_proxy(space.parse_chromosome(child.chromosome)) for child in audited]
    methods = RankingMethods(checkpoint, create_local_executor(data, settings, device), children)
    scores = {
        "fine_tuning": methods.score_after_fine_tuning(),
        "audited_children": methods.score_after_training_bank(children),
        "random_children": methods.score_after_training_bank(methods.sample_random_children()),
    }
    results = {}
    for name, evaluations in scores.items():
        fitness = [evaluation.value for evaluation in evaluations]
        rescored = [child.model_copy(update={"fitness": value}) for child, value in zip(audited, fitness, strict=True)]
        results[name] = asdict(correlate_children(rescored).tau["bank"]) | {"fitness": fitness}
    print(json.dumps({"hardware": describe_hardware(device), "methods": results}, indent=1))


if __name__ == "__main__":
    main()
