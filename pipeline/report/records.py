"""The inputs of a report."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from pipeline.analysis.statistics import Agreement
from pipeline.data import PreparedDataset
from pipeline.records.pretrained import BackboneSource
from pipeline.records.results import TrainedNetwork
from pipeline.records.search import SearchState
from pipeline.settings import Settings

REPORT_FILE = "report.html"


class ModelRecord(NamedTuple):
    uri: str
    has_onnx: bool
    backbone: BackboneSource | None = None


@dataclass(frozen=True, kw_only=True)
class RetrainingRecord:
    """A finished retraining."""

    run_id: str
    end_time: datetime
    settings: Settings  # with the lengths that `--minutes` chose
    networks: list[TrainedNetwork]
    model: ModelRecord | None  # the first network's first seed; None if the model was deleted


@dataclass(frozen=True, kw_only=True)
class SearchRecord:
    """A search, finished or not, with its data, its retrainings and its newest audit."""

    run_id: str
    name: str
    run_state: str  # running, finished, interrupted or failed
    state: SearchState
    data: PreparedDataset
    retrainings: list[RetrainingRecord] = field(default_factory=list)
    audit: dict[str, Agreement] | None = None  # of `bank`, `seeds` and `macs` with the accuracy from scratch


class ReportLocation(NamedTuple):
    """Where the report is logged, for the commands that it prints."""

    run_id: str
    tracking_uri: str | None  # None if it contains a password
