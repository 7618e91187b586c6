"""Update rules on a network's flat weight vector."""

from pipeline.settings import Recipe
from pipeline.training.optimizers.adamw import AdamW
from pipeline.training.optimizers.base import Optimizer
from pipeline.training.optimizers.muon import Muon
from pipeline.training.optimizers.sgd import Sgd

__all__ = ["Optimizer", "get_optimizer_class"]

_OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": Sgd, "adamw": AdamW, "muon": Muon}


def get_optimizer_class(recipe: Recipe) -> type[Optimizer]:
    return _OPTIMIZERS[recipe.optimizer]
