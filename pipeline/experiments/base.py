"""What a retraining and an audit share."""

from pathlib import Path

from pipeline.records.plans import AuditPlan, RetrainPlan
from pipeline.records.training import TrainingStates, sum_steps
from pipeline.settings import Settings
from pipeline.storage.plans import write_plan
from pipeline.training.executor import Executor


class PlannedTask[Plan: (RetrainPlan, AuditPlan)]:
    """Standalone trainings that follow a fixed `plan`. Its checkpoint is the plan and the `trainings`."""

    def __init__(self, plan: Plan, trainings: TrainingStates, executor: Executor) -> None:
        self.plan: Plan = plan
        self.trainings, self.executor = trainings, executor

    @property
    def settings(self) -> Settings:
        return self.plan.settings

    @property
    def checkpoint_name(self) -> str:
        return f"step-{sum_steps(self.trainings):010d}.safetensors"

    def write_checkpoint(self, path: Path) -> None:
        write_plan(path, self.plan, self.trainings)
