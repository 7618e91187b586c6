"""The audit: the rank correlation of a search's fitness with accuracy after training from scratch."""

import uuid
from collections.abc import Iterator
from random import Random

import numpy as np

from pipeline.analysis.statistics import compute_rank_agreement
from pipeline.architecture import count_macs, count_params
from pipeline.errors import InputError
from pipeline.experiments.base import PlannedTask
from pipeline.records.plans import AuditPlan, AuditSample
from pipeline.records.results import AuditedChild, AuditResult
from pipeline.records.search import SearchCheckpoint
from pipeline.records.training import sum_steps
from pipeline.runtime.seeds import derive_seed
from pipeline.search import Search
from pipeline.search.finalists import interleave_groups
from pipeline.settings import Settings
from pipeline.training.executor import Executor
from pipeline.training.standalone import TrainingJob

MIN_CHILD_COUNT = 4
SEED_COUNT = 2


def create_audit_plan(
    checkpoint: SearchCheckpoint, search_run_id: str, settings: Settings, executor: Executor
) -> AuditPlan:
    """Sample children evenly across families, and rescore them on its last bank if its evaluator supports that."""
    state, space = checkpoint.state, checkpoint.state.make_space()
    children = sorted(state.rank_children(), key=lambda child: child.birth)
    if len(children) < MIN_CHILD_COUNT:
        raise InputError(f"An audit needs {MIN_CHILD_COUNT} different children, and this search has {len(children)}.")
    Random(derive_seed(settings.seed, "audit")).shuffle(children)
    children = interleave_groups(children, space.get_family)[: settings.audit.children]
    evaluator = Search(checkpoint, executor).evaluator
    evaluator.take_results()  # those of an unfinished generation
    list(evaluator.rescore_children(children, None, settings.seed))
    rescored = {birth: result.value for birth, result in evaluator.take_results().items()}
    samples = [
        AuditSample(
            birth=child.birth,
            chromosome=space.format_chromosome(child.chromosome),
            architecture=space.decode_chromosome(child.chromosome),
            fitness=rescored.get(child.birth, child.fitness),
        )
        for child in children
    ]
    return AuditPlan(
        id=uuid.uuid4().hex,
        settings=settings,
        data=state.data,
        samples=samples,
        search_id=state.id,
        search_run_id=search_run_id,
        pretrained=checkpoint.pretrained,
    )


def correlate_children(children: list[AuditedChild]) -> AuditResult:
    """Correlate fitness, MACs and parameters with the mean accuracy, and one seed's accuracy with the other's."""
    rows = [(child.fitness, child.macs, child.param_count, child.first, child.second) for child in children]
    fitness, macs, params, first, second = np.array(rows, float).T
    mean = (first + second) / 2
    pairs = {"bank": (fitness, mean), "seeds": (first, second), "macs": (macs, mean), "params": (params, mean)}
    return AuditResult(tau={name: compute_rank_agreement(*pair) for name, pair in pairs.items()}, children=children)


class Audit(PlannedTask[AuditPlan]):
    @property
    def step_count(self) -> int:
        return self.executor.trainer.count_steps(self.settings.audit, self.settings.retrain)

    def run(self) -> Iterator[None]:
        recipe, seed = self.settings.retrain, self.settings.seed
        jobs = {
            f"{sample.birth}.{index}": TrainingJob(
                sample.architecture,
                recipe,
                self.step_count,
                derive_seed(seed, "audit", index),
                pretrained=self.plan.pretrained.tensors,
            )
            for sample in self.plan.samples
            for index in range(SEED_COUNT)
        }
        return self.executor.run_jobs(jobs, self.trainings)

    def get_progress(self) -> tuple[int, int]:
        return sum_steps(self.trainings), SEED_COUNT * len(self.plan.samples) * self.step_count

    def compute_result(self) -> AuditResult:
        return correlate_children(
            [
                AuditedChild(
                    **sample.model_dump(exclude={"architecture"}),
                    macs=count_macs(sample.architecture),
                    param_count=count_params(sample.architecture),
                    first=self.trainings[f"{sample.birth}.0"].require_result().value,
                    second=self.trainings[f"{sample.birth}.1"].require_result().value,
                )
                for sample in self.plan.samples
            ]
        )
