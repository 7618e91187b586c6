"""The name and the learning curves of a retraining's run."""

from collections.abc import Callable

from pipeline.experiments.retraining import Retraining
from pipeline.records.plans import RetrainPlan
from pipeline.tracking.runs import StepRun
from pipeline.tracking.tasks import TaskLogger

FIRST_KEY = "top1"


def format_metric_name(key: str, name: str) -> str:
    """Prefix `name` with the network's `key`, except for the first network."""
    return name if key == FIRST_KEY else f"{key}.{name}"


def format_run_name(plan: RetrainPlan) -> str:
    return f"retrain {plan.data.name}, {plan.candidates[0].name.lower()}"


class RetrainLogger(TaskLogger):
    def __init__(self, run: StepRun, retraining: Retraining) -> None:
        self.run, self.retraining = run, retraining
        self.epoch_steps = retraining.executor.trainer.batches.count_epoch_steps(retraining.settings.retrain.batch_size)
        self.logged_points: set[tuple[str, float, int]] = set()

    def format_progress(self) -> str:
        for candidate, training in self.retraining.list_started_trainings():
            if training.result is None:
                accuracy = f", validation {training.curve[-1][2]:.3f}" if training.curve else ""
                return f"{candidate.name}, seed {candidate.seed + 1}{accuracy}"
        return ""

    def prepare_upload(self, is_final: bool) -> Callable[[], None]:
        points = {
            (format_metric_name(candidate.key, metric), value, round(epoch * self.epoch_steps))
            for candidate, training in self.retraining.list_started_trainings()
            if candidate.seed == 0
            for epoch, *values in training.curve
            for metric, value in zip(("loss", "validation_accuracy"), values, strict=True)
        }

        def log_new_points() -> None:
            self.run.log_curves(points - self.logged_points)
            self.logged_points |= points

        return log_new_points
