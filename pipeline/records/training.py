"""The progress of networks that are trained standalone."""

from typing import Any

from pydantic import BaseModel, Field

from pipeline.records.evaluation import EvaluationResult


class TrainingState(BaseModel):
    # While it trains: `weights`, BN `statistics` and the optimizer's state. Afterwards, only for a final training:
    # `weights`, `statistics`, and the test split's `predictions` and `confidence`. A candidate of successive halving
    # keeps its tensors until it is eliminated, and adds its `image_scores`.
    tensors: dict[str, Any] = Field(default_factory=dict, exclude=True)
    step: int = 0
    rung: int = 0  # of successive halving
    schedule_start: int = 0  # the step at which the rung, and so its learning rate schedule, began
    loss_sum: float = 0.0  # since the last point of `curve`
    seconds: float = 0.0
    curve: list[tuple[float, float, float]] = []  # epoch, mean loss, validation accuracy
    result: EvaluationResult | None = None  # the validation accuracy, once the training has ended

    def require_result(self) -> EvaluationResult:
        assert self.result is not None, "the training has not ended"
        return self.result

    def promote_to_next_rung(self) -> None:
        self.rung, self.schedule_start, self.result = self.rung + 1, self.step, None

    def move_tensors(self, device: Any) -> None:
        self.tensors = {name: tensor.to(device) for name, tensor in self.tensors.items()}


TrainingStates = dict[str, TrainingState]  # by job name


def sum_steps(trainings: TrainingStates) -> int:
    return sum(training.step for training in trainings.values())
