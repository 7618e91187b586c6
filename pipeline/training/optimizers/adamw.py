"""AdamW (Loshchilov and Hutter, 2019) without bias correction."""

from collections.abc import Sequence

from torch import Tensor

from pipeline.settings import Recipe
from pipeline.training.optimizers.graphed import GraphedOptimizer

SECOND_MOMENT_DECAY = 0.95
EPSILON = 1e-8


def apply_adamw_update(rows: Sequence[Tensor], gradient: Tensor, learning_rate: Tensor, recipe: Recipe) -> None:
    """Bias correction would need a step count for each weight of a bank.

    With decays of 0.9 and 0.95, omitting it scales a step by 0.45 to 1.1.
    """
    weights, momentum, second_moment = rows
    momentum.lerp_(gradient, 1 - recipe.momentum)
    second_moment.lerp_(gradient.square(), 1 - SECOND_MOMENT_DECAY)
    direction = momentum / second_moment.sqrt().add_(EPSILON)
    weights.sub_(direction.add_(weights, alpha=recipe.weight_decay).mul_(learning_rate))


class AdamW(GraphedOptimizer):
    state_names = ("momentum", "second_moment")

    def update_rows(self, rows: Sequence[Tensor], gradient: Tensor, learning_rate: Tensor) -> None:
        apply_adamw_update(rows, gradient, learning_rate, self.recipe)
