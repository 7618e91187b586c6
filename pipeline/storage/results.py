"""`results.parquet`, with a row for each full training and its test predictions, and `audit.json`."""

import json
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.analysis.accuracy import compute_accuracy
from pipeline.architecture import count_macs, count_params
from pipeline.records.plans import RetrainCandidate
from pipeline.records.results import AuditResult, TrainedNetwork
from pipeline.records.training import TrainingState
from pipeline.storage.migrations import upgrade_audit_result_v1
from pipeline.storage.versioning import StoredFormat, parse_record

RESULTS_FILE, AUDIT_FILE = "results.parquet", "audit.json"
RESULTS_FORMAT, AUDIT_RESULT_FORMAT = StoredFormat(), StoredFormat((upgrade_audit_result_v1,))


def build_results_table(trainings: Iterable[tuple[RetrainCandidate, TrainingState]], labels: np.ndarray) -> pa.Table:
    rows = []
    for candidate, training in trainings:
        predictions = training.tensors["predictions"].numpy()
        rows.append(
            candidate.model_dump(include={"key", "role", "name", "chromosome", "seed"})
            | {
                "param_count": count_params(candidate.architecture),
                "macs": count_macs(candidate.architecture),
                "seconds": training.seconds,
                "validation_accuracy": training.require_result().value,
                "test_accuracy": compute_accuracy(predictions, labels),
                "test_balanced_accuracy": compute_accuracy(predictions, labels, balanced=True),
                "curve": [list(point) for point in training.curve],
                "predictions": predictions,
                "confidence": training.tensors["confidence"].numpy(),
            }
        )
    return pa.Table.from_pylist(rows, metadata={"format_version": str(RESULTS_FORMAT.version)})


def group_by_network(rows: list[dict[str, Any]]) -> dict[str, TrainedNetwork]:
    """Merge the rows of the results table that share a `key`."""
    networks = {}
    for key in dict.fromkeys(row["key"] for row in rows):
        first, *_ = seeds = [row for row in rows if row["key"] == key]
        networks[key] = TrainedNetwork(
            role=first["role"],
            name=first["name"],
            chromosome=first["chromosome"],
            param_count=round(fmean(row["param_count"] for row in seeds)),
            macs=round(fmean(row["macs"] for row in seeds)),
            seconds=sum(row["seconds"] for row in seeds),
            predictions=np.array([row["predictions"] for row in seeds]),
            confidence=np.array(first["confidence"]),
            validation_accuracy=[row["validation_accuracy"] for row in seeds],
            curve=[tuple(point) for point in first["curve"]],
        )
    return networks


def read_results(path: Path) -> dict[str, TrainedNetwork]:
    table = pq.read_table(path)
    version = table.schema.metadata[b"format_version"].decode()
    return group_by_network(RESULTS_FORMAT.upgrade_document({"rows": table.to_pylist()}, version, RESULTS_FILE)["rows"])


def dump_audit_result(result: AuditResult) -> dict[str, Any]:
    return {"format_version": AUDIT_RESULT_FORMAT.version} | result.model_dump(mode="json")


def read_audit_result(path: Path) -> AuditResult:
    document = json.loads(path.read_bytes())
    version = document.pop("format_version")
    return parse_record(AuditResult, AUDIT_RESULT_FORMAT.upgrade_document(document, version, AUDIT_FILE), AUDIT_FILE)
