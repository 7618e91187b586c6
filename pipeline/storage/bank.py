"""The bank file: a `SearchCheckpoint`."""

from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from pipeline.records.pretrained import PretrainedWeights
from pipeline.records.search import Child, SearchCheckpoint, SearchState
from pipeline.records.training import TrainingStates
from pipeline.storage.checkpoint import (
    CheckpointFormat,
    attach_training_tensors,
    collect_pretrained_tensors,
    collect_training_tensors,
    detach_pretrained_tensors,
    select_tensors,
)
from pipeline.storage.migrations import upgrade_bank_v1
from pipeline.storage.versioning import StoredFormat

ROW_NAMES = ("weights", "momentum", "second_moment")  # of an entry: the weights, then the optimizer's state
TRAINING_PREFIX = "training/"


class BankRecord(BaseModel):
    state: SearchState
    pending_children: list[Child]
    latencies: dict[str, float]
    strategy_state: dict[str, Any] | None
    evaluator_state: dict[str, Any] | None
    trainings: TrainingStates
    pretrained: PretrainedWeights


BANK_FORMAT = CheckpointFormat("bank", BankRecord, StoredFormat((upgrade_bank_v1,)))


def write_bank(path: Path, checkpoint: SearchCheckpoint) -> None:
    tensors = collect_training_tensors(checkpoint.trainings, TRAINING_PREFIX)
    tensors |= collect_pretrained_tensors(checkpoint.pretrained)
    for name, entry in checkpoint.entries.items():
        tensors |= {f"{ROW_NAMES[index]}/{name}": row for index, row in enumerate(entry)}
    BANK_FORMAT.write_file(path, BankRecord.model_validate(checkpoint, from_attributes=True), tensors)


def read_bank(path: Path, label: str | None = None) -> SearchCheckpoint:
    record, tensors = BANK_FORMAT.read_file(path, label)
    record.pretrained.tensors = detach_pretrained_tensors(tensors)
    attach_training_tensors(record.trainings, tensors, TRAINING_PREFIX)
    weights, *state = (select_tensors(tensors, f"{row_name}/") for row_name in ROW_NAMES)
    entries = {name: torch.stack([row[name] for row in (weights, *state) if row]) for name in weights}
    return SearchCheckpoint(**dict(record), entries=entries)
