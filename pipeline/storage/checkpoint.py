"""The container of banks, retrainings and audits: safetensors with a kind, a version, a checksum and a JSON record."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
import torch
from pydantic import BaseModel
from torch import Tensor

from pipeline.errors import CorruptCheckpointError
from pipeline.records.pretrained import PretrainedWeights
from pipeline.records.training import TrainingStates
from pipeline.storage.versioning import StoredFormat, parse_record

RECORD_KEY = "state.json"  # a tensor of bytes, because the size of a safetensors header is limited
PRETRAINED_PREFIX = "pretrained/"


def _compute_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class CheckpointFormat[Record: BaseModel]:
    kind: str
    model: type[Record]
    versions: StoredFormat

    def write_file(self, path: Path, record: Record, tensors: Mapping[str, Tensor]) -> None:
        """Replace `path` atomically."""
        arrays = {name: tensor.cpu().contiguous().numpy() for name, tensor in tensors.items()}
        arrays[RECORD_KEY] = np.frombuffer(record.model_dump_json().encode(), np.uint8)
        metadata = {"kind": self.kind, "format_version": str(self.versions.version)}
        partial_path = path.with_suffix(".partial")
        try:
            with partial_path.open("wb") as file:
                file.write(safetensors.numpy.save(arrays, metadata | {"sha256": _compute_checksum(arrays)}))
                file.flush()
                os.fsync(file.fileno())
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)

    def read_file(self, path: Path, label: str | None = None) -> tuple[Record, dict[str, Tensor]]:
        """Errors name the file as `label`, by default its path."""
        label = label or str(path)
        try:
            with safetensors.safe_open(path, "np") as file:
                metadata = file.metadata() or {}
                if metadata.get("kind") != self.kind or "format_version" not in metadata:
                    raise CorruptCheckpointError(f"{label} is not an eblock-nas {self.kind} file.")
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, TypeError) as error:
            raise CorruptCheckpointError(f"{label} is cut off, damaged or no {self.kind} file ({error}).") from None
        if _compute_checksum(arrays) != metadata.get("sha256"):
            raise CorruptCheckpointError(f"{label} is damaged: its contents do not match its checksum.")
        document = json.loads(arrays.pop(RECORD_KEY).tobytes())
        document = self.versions.upgrade_document(document, metadata["format_version"], label)
        return parse_record(self.model, document, label), {name: torch.tensor(array) for name, array in arrays.items()}


def collect_training_tensors(trainings: TrainingStates, prefix: str = "") -> dict[str, Tensor]:
    return {f"{prefix}{job}/{key}": value for job, state in trainings.items() for key, value in state.tensors.items()}


def collect_pretrained_tensors(pretrained: PretrainedWeights) -> dict[str, Tensor]:
    return {PRETRAINED_PREFIX + name: tensor for name, tensor in pretrained.tensors.items()}


def detach_pretrained_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Remove them from `tensors`, and return them."""
    return {name: tensors.pop(PRETRAINED_PREFIX + name) for name in select_tensors(tensors, PRETRAINED_PREFIX)}


def select_tensors(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def attach_training_tensors(trainings: TrainingStates, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
    for name, tensor in select_tensors(tensors, prefix).items():
        job, _, key = name.rpartition("/")
        if job in trainings:  # a migration may have dropped it
            trainings[job].tensors[key] = tensor
