"""Full trainings of the chosen networks and their baselines, with one recipe and the same seeds."""

import uuid
from collections.abc import Generator, Iterator, Mapping

from pipeline.architecture import get_backbone
from pipeline.errors import ExecutionError, InputError
from pipeline.experiments.base import PlannedTask
from pipeline.experiments.pacing import RetrainPacer
from pipeline.models.pretrained import load_pretrained_weights
from pipeline.records.dataset import DatasetInfo
from pipeline.records.plans import RetrainCandidate, RetrainPlan, Role
from pipeline.records.pretrained import PretrainedWeights
from pipeline.records.training import TrainingState, TrainingStates, sum_steps
from pipeline.runtime.seeds import derive_seed
from pipeline.settings import Settings
from pipeline.spaces import make_space
from pipeline.training.executor import Executor
from pipeline.training.halving import count_halving_steps, run_successive_halving
from pipeline.training.probe import MIN_VALIDATION_IMAGES, probe_network
from pipeline.training.standalone import CURVE_POINT_COUNT, TrainingJob
from pipeline.training.timing import Deadline


def create_retrain_plan(
    settings: Settings,
    data: DatasetInfo,
    chromosomes: Mapping[str, str],
    role: Role,
    pretrained: PretrainedWeights | None = None,
) -> RetrainPlan:
    """`chromosomes` maps display names to chromosome text. The first network gets `role`.

    `pretrained` holds the weights of the search, if there is one. Without one, the backbones' weights are loaded.
    """
    space, candidates = make_space(settings, data.shape, len(data.classes)), []
    for rank, (name, text) in enumerate(chromosomes.items(), 1):
        chromosome = space.parse_chromosome(text)
        candidates += RetrainCandidate(
            key=f"top{rank}",
            role=role if rank == 1 else "child",
            name=name,
            chromosome=space.format_chromosome(chromosome),
            architecture=space.decode_chromosome(chromosome),
        ).replicate_for_seeds(settings.retrain.seeds)
    backbones = sorted(set(filter(None, (get_backbone(candidate.architecture) for candidate in candidates))))
    names = settings.space.pretrained
    if pretrained is None or (names == "auto" and not pretrained.sources.keys() >= set(backbones)):
        pretrained = load_pretrained_weights(backbones if names == "auto" else names, data.shape[2])
    if names != "none" and (missing := [name for name in backbones if name not in pretrained.sources]):
        raise InputError(f"The chromosome needs weights for {missing[0]}, and space.pretrained lists none.")
    return RetrainPlan(id=uuid.uuid4().hex, settings=settings, data=data, candidates=candidates, pretrained=pretrained)


class Retraining(PlannedTask[RetrainPlan]):
    def __init__(
        self, plan: RetrainPlan, trainings: TrainingStates, executor: Executor, deadline: Deadline | None = None
    ) -> None:
        """A `deadline` needs a new retraining, and determines the length of its trainings."""
        super().__init__(plan, trainings, executor)
        self.pacer = deadline and RetrainPacer(plan, executor, deadline)
        if any(training.step > self.step_count for _, training in self.list_started_trainings()):
            raise InputError(
                f"The retraining is already past {self.step_count} steps, so it cannot be made that short."
            )

    @property
    def step_count(self) -> int:
        return self.executor.trainer.count_steps(self.settings.retrain, self.settings.retrain)

    @property
    def selection_step_count(self) -> int:
        return min(self.step_count, self.executor.trainer.count_steps(self.settings.finalists, self.settings.retrain))

    def run(self) -> Iterator[None]:
        yield from self.select_baselines()
        step: int | None = 0
        while step is not None:
            step = self.pacer.plan_round(step) if self.pacer else None
            yield from self._train_candidates(pause_step=step)

    def select_baselines(self) -> Iterator[None]:
        """Add the best candidate of each baseline to the plan's `candidates`."""
        for role, candidates in self._group_baseline_candidates().items():
            if all(candidate.role != role for candidate in self.plan.candidates):
                self._add_baseline((yield from self._select_baseline(candidates)))

    def _group_baseline_candidates(self) -> dict[Role, list[RetrainCandidate]]:
        candidates = self.plan.baseline_candidates
        return {first.role: [c for c in candidates if c.role == first.role] for first in candidates}

    def _select_baseline(self, candidates: list[RetrainCandidate]) -> Generator[None, None, RetrainCandidate]:
        """As the search chooses its winner: by successive halving, with the probe as the prior where it applies."""
        trainer, settings, tensors = self.executor.trainer, self.settings, self.plan.pretrained.tensors
        if len(candidates) > 1 and candidates[0].role == "mobilenet":
            options = tensors, settings.search.score_images, settings.seed
            candidates = sorted(
                candidates, key=lambda c: -(probe_network(trainer, c.architecture, *options).value or 0)
            )
            if trainer.batches.count_images("validation") < MIN_VALIDATION_IMAGES:
                return candidates[0]
        if len(candidates) == 1:
            return candidates[0]
        jobs = {c.name: self._make_job(c, self.selection_step_count) for c in candidates}
        ranking = yield from run_successive_halving(self.executor, jobs, self.trainings)
        for name in jobs:
            self.trainings[name].tensors = {}
        return next((c for c in candidates if c.name in ranking[:1]), candidates[0])

    def _add_baseline(self, baseline: RetrainCandidate) -> None:
        """A baseline that is also the best founder is trained once."""
        others = [c for c in self.plan.candidates if c.role != "founder"]
        founders = [c for c in self.plan.candidates if c.role == "founder" and c.architecture != baseline.architecture]
        self.plan.candidates = [*others, *baseline.replicate_for_seeds(self.settings.retrain.seeds), *founders]

    def _make_job(self, candidate: RetrainCandidate, step_count: int) -> TrainingJob:
        seed, recipe = derive_seed(self.settings.seed, "retrain", candidate.seed), self.settings.retrain
        return TrainingJob(candidate.architecture, recipe, step_count, seed, pretrained=self.plan.pretrained.tensors)

    def _train_candidates(self, pause_step: int | None) -> Iterator[None]:
        point_count = self.plan.curve_point_count or CURVE_POINT_COUNT
        jobs = {
            c.job_name: self._make_job(c, self.step_count)._replace(
                final=True, pause_step=pause_step, curve_point_count=point_count
            )
            for c in self.plan.candidates
        }
        for _ in self.executor.run_jobs(jobs, self.trainings):
            yield
            for candidate, training in self.list_started_trainings():
                if training.result and training.result.failure:
                    raise ExecutionError(
                        f"The training of {candidate.name} failed: {training.result.failure}."
                        " Retrain with a lower retrain.learning_rate or retrain.batch_size."
                    )

    def list_started_trainings(self) -> list[tuple[RetrainCandidate, TrainingState]]:
        return [(c, self.trainings[c.job_name]) for c in self.plan.candidates if c.job_name in self.trainings]

    def get_selection_accuracies(self) -> dict[str, float | None]:
        """Return the accuracy of each baseline candidate that was trained, in its last rung."""
        names = (candidate.name for candidate in self.plan.baseline_candidates)
        return {name: self.trainings[name].require_result().value for name in names if name in self.trainings}

    def get_progress(self) -> tuple[int, int]:
        completed, started = sum_steps(self.trainings), self.list_started_trainings()
        selection_steps: float = completed - sum(training.step for _, training in started)
        if not started:
            groups = self._group_baseline_candidates().values()
            selection_steps = sum(count_halving_steps(len(group), self.selection_step_count) for group in groups)
        return completed, self.plan.count_trainings() * self.step_count + round(selection_steps)
