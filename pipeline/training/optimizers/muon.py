"""Muon (Jordan et al., 2024) at a constant norm for the weight matrices, and AdamW for the other parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import matrix_norm

from pipeline.architecture import Architecture
from pipeline.settings import Recipe
from pipeline.training.optimizers.adamw import AdamW, apply_adamw_update
from pipeline.training.optimizers.graphed import GraphedOptimizer
from pipeline.training.optimizers.matrices import MatrixLayout

NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
NEWTON_SCHULZ_ITERATIONS = 5
ADAMW_RATE_RATIO = 0.4  # AdamW's learning rate over Muon's
MIN_NORM = 1e-20


def normalise_matrices(batch: Tensor) -> Tensor:
    """Scale each matrix to a Frobenius norm of 1. A zero matrix stays zero."""
    return batch / matrix_norm(batch, keepdim=True).clamp_(min=MIN_NORM)


def orthogonalise_matrices(batch: Tensor) -> Tensor:
    """Move each matrix's singular values towards 1. Zero padding stays zero, and does not affect the result."""
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    result = normalise_matrices(batch).to(torch.bfloat16 if batch.is_cuda else batch.dtype)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = result @ result.mT
        result = torch.baddbmm(result, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), result, beta=linear)
    return result.to(batch.dtype)


class Muon(GraphedOptimizer):
    """A matrix moves by `learning_rate` times its Frobenius norm, and is then rescaled to that norm."""

    state_names = AdamW.state_names

    def __init__(
        self, architecture: Architecture, recipe: Recipe, device: torch.device, use_graph: bool = False
    ) -> None:
        super().__init__(architecture, recipe, device, use_graph)
        self.layout = MatrixLayout(architecture, device)

    def update_rows(self, rows: Sequence[Tensor], gradient: Tensor, learning_rate: Tensor) -> None:
        indices = self.layout.other_indices
        *other_rows, other_gradient = (row.index_select(0, indices) for row in (*rows, gradient))
        apply_adamw_update(other_rows, other_gradient, learning_rate * ADAMW_RATE_RATIO, self.recipe)
        self._update_matrices(rows[0], rows[1], gradient, learning_rate)
        for row, other_row in zip(rows, other_rows, strict=True):
            row.index_copy_(0, indices, other_row)

    def _update_matrices(self, weights: Tensor, momentum: Tensor, gradient: Tensor, learning_rate: Tensor) -> None:
        layout, decay = self.layout, self.recipe.momentum
        nesterov = layout.pack_values(gradient.lerp(momentum.lerp_(gradient, 1 - decay), decay))
        packed = layout.pack_values(weights)
        for batch, direction in zip(layout.get_batches(packed), layout.get_batches(nesterov), strict=True):
            norms = matrix_norm(batch, keepdim=True)
            batch.addcmul_(normalise_matrices(orthogonalise_matrices(direction)), learning_rate * norms, value=-1)
            torch.mul(normalise_matrices(batch), norms, out=batch)
        layout.unpack_values(packed, out=weights)
