"""The checkpoint of a retraining or an audit: its plan, and the trainings that it has started."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pipeline.records.plans import AuditPlan, RetrainPlan
from pipeline.records.training import TrainingStates
from pipeline.storage.checkpoint import (
    CheckpointFormat,
    attach_training_tensors,
    collect_pretrained_tensors,
    collect_training_tensors,
    detach_pretrained_tensors,
)
from pipeline.storage.migrations import upgrade_plan_v1
from pipeline.storage.versioning import StoredFormat


class PlanRecord[Plan](BaseModel):
    plan: Plan
    trainings: TrainingStates


RETRAINING_FORMAT = CheckpointFormat("retraining", PlanRecord[RetrainPlan], StoredFormat((upgrade_plan_v1,)))
AUDIT_FORMAT = CheckpointFormat("audit", PlanRecord[AuditPlan], StoredFormat((upgrade_plan_v1,)))


def write_plan(path: Path, plan: RetrainPlan | AuditPlan, trainings: TrainingStates) -> None:
    file_format: CheckpointFormat[Any] = RETRAINING_FORMAT if isinstance(plan, RetrainPlan) else AUDIT_FORMAT
    tensors = collect_training_tensors(trainings) | collect_pretrained_tensors(plan.pretrained)
    file_format.write_file(path, file_format.model(plan=plan, trainings=trainings), tensors)


def _read_plan[Plan: (RetrainPlan, AuditPlan)](
    file_format: CheckpointFormat[PlanRecord[Plan]], path: Path, label: str | None
) -> tuple[Plan, TrainingStates]:
    record, tensors = file_format.read_file(path, label)
    record.plan.pretrained.tensors = detach_pretrained_tensors(tensors)
    attach_training_tensors(record.trainings, tensors)
    return record.plan, record.trainings


def read_retraining(path: Path, label: str | None = None) -> tuple[RetrainPlan, TrainingStates]:
    return _read_plan(RETRAINING_FORMAT, path, label)


def read_audit(path: Path, label: str | None = None) -> tuple[AuditPlan, TrainingStates]:
    return _read_plan(AUDIT_FORMAT, path, label)
