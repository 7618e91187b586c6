"""The optimizer interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from pipeline.architecture import Architecture
from pipeline.settings import Recipe


class Optimizer(ABC):
    """The update rule for one architecture. Its state is one value per weight for each of `state_names`.

    That state starts as zeros and is kept beside the weights, so a bank slices it as it slices them.
    """

    state_names: ClassVar[tuple[str, ...]]

    def __init__(
        self, architecture: Architecture, recipe: Recipe, device: torch.device, use_graph: bool = False
    ) -> None:
        """`use_graph` allows the update to be replayed from a CUDA graph."""
        self.architecture, self.recipe, self.device, self.use_graph = architecture, recipe, device, use_graph

    @abstractmethod
    def apply_update(self, rows: Sequence[Tensor], gradient: Tensor, learning_rate: float, skip: Tensor) -> None:
        """Update `rows`, the weights followed by the state, in place. If the scalar `skip` is 1, change nothing.

        `skip` stays on the device, so that the host does not wait for each step.
        """
