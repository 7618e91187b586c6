"""The results of a retraining and of an audit."""

from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from pipeline.analysis.statistics import Agreement
from pipeline.records.plans import Role


@dataclass(frozen=True, kw_only=True)
class TrainedNetwork:
    """A network that was trained from scratch with one or more seeds."""

    role: Role
    name: str
    chromosome: str
    param_count: int
    macs: int
    seconds: float
    predictions: np.ndarray  # class indices, seeds x test images; for the role `random`, a row for each chromosome
    confidence: np.ndarray  # the first seed's probability of each prediction
    validation_accuracy: list[float]  # for each seed
    curve: list[tuple[float, float, float]]  # the first seed's epoch, loss and validation accuracy


class AuditedChild(BaseModel):
    birth: int
    chromosome: str
    fitness: float | None
    macs: int
    param_count: int | None  # None in format version 1
    first: float | None  # the validation accuracy with each of two seeds
    second: float | None


class AuditResult(BaseModel):
    tau: dict[str, Agreement]  # of `bank`, `seeds`, `macs` and `params` with the accuracy from scratch
    children: list[AuditedChild]
