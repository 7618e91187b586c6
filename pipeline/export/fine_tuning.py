"""Quantization-aware fine-tuning: a simulated int8 model learns to reproduce the float model's probabilities."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.export.folding import FoldedModel, compute_logits
from pipeline.export.quantization import QuantizedModel, compute_affine_parameters, quantize_weights, simulate_logits
from pipeline.runtime.console import show_progress

# In int8 levels for each step. After folding and equalization, the weights' magnitudes span many powers of ten.
LEARNING_RATE = 0.01


def fine_tune_model(
    model: QuantizedModel, teacher: FoldedModel, load_batch: Callable[[], Tensor], step_count: int
) -> QuantizedModel:
    """Train the weights and biases with Adam, on the uint8 images that `load_batch` returns."""
    graph, weights, biases = model.folded
    output_scales = compute_affine_parameters(model.ranges)[0]
    weight_scales = {i: torch.tensor(quantize_weights(model, i)[0].scales).view(-1, 1, 1, 1) for i in biases}
    weight_updates = {index: torch.zeros_like(weights[index], requires_grad=True) for index in biases}
    bias_updates = {index: torch.zeros_like(bias, requires_grad=True) for index, bias in biases.items()}

    def apply_updates() -> QuantizedModel:
        new_weights = {index: weights[index] + weight_scales[index] * weight_updates[index] for index in biases}
        new_biases = {index: biases[index] + output_scales[index] * bias_updates[index] for index in biases}
        return model._replace(folded=FoldedModel(graph, weights | new_weights, new_biases))

    optimizer = torch.optim.Adam([*weight_updates.values(), *bias_updates.values()], LEARNING_RATE, eps=1e-12)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, step_count)
    with show_progress("Fine-tuning") as update_progress:
        for step in range(step_count):
            images = load_batch()
            with torch.no_grad():
                targets = compute_logits(teacher, images).softmax(1)
            with torch.enable_grad():
                functional.cross_entropy(simulate_logits(apply_updates(), images), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            update_progress(step + 1, step_count)
    with torch.no_grad():
        return apply_updates()
