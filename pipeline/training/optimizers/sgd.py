"""SGD with Nesterov momentum."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim.sgd import sgd

from pipeline.engines.devices import is_tested_device
from pipeline.training.optimizers.base import Optimizer


class Sgd(Optimizer):
    state_names = ("momentum",)

    def apply_update(self, rows: Sequence[Tensor], gradient: Tensor, learning_rate: float, skip: Tensor) -> None:
        fused = is_tested_device(self.device)  # other back ends may ignore `found_inf`
        if not fused and skip.item():
            return
        weights, momentum = rows
        sgd(
            [weights],
            [gradient],
            [momentum],
            fused=fused,
            found_inf=skip if fused else None,
            lr=learning_rate,
            momentum=self.recipe.momentum,
            weight_decay=self.recipe.weight_decay,
            nesterov=True,
            dampening=0,
            maximize=False,
        )
