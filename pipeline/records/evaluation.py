"""The result of a training step, a scoring pass or a whole training."""

from dataclasses import dataclass
from enum import StrEnum


class Failure(StrEnum):
    """The values are stored, and shown to users as a child's `failure`."""

    NOT_FINITE = "its loss, gradient or outputs were not finite"
    OUT_OF_MEMORY = "it ran out of memory"


@dataclass(frozen=True)
class EvaluationResult:
    """Either `value`, which is a loss or an accuracy, or the `failure` that prevented it."""

    value: float | None = None
    failure: Failure | None = None

    def require_value(self) -> float:
        assert self.value is not None, self.failure
        return self.value
