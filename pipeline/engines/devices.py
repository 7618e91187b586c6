"""Validation of the devices that the project's tests have never run on, such as MPS, XPU and ROCm."""

import torch
from torch import Tensor

from pipeline.architecture import OPERATIONS, DenseArchitecture, Layer, Shape
from pipeline.engines.reference import ReferenceEngine
from pipeline.errors import InputError
from pipeline.models.parameters import initialize_statistics, initialize_weights

# Every operation, with odd sizes so that the parameters are not aligned.
PROBE = DenseArchitecture(Shape(7, 9, 3), 3, 5, (tuple(Layer(n, (0,), 7, n, 3) for n in OPERATIONS), ()))
PROBE_TOLERANCE = 0.05  # relative to the norm; it allows for TF32 products


def is_tested_device(device: torch.device) -> bool:
    """Return whether `device` is a CPU or an NVIDIA GPU. PyTorch's ROCm builds also use the type "cuda"."""
    return device.type == "cpu" or (device.type == "cuda" and torch.version.hip is None)


def _run_probe(device: torch.device) -> dict[str, Tensor]:
    engine, generator = ReferenceEngine(PROBE, bf16=False), torch.Generator().manual_seed(0)
    weights, statistics = initialize_weights(PROBE, "he", 0).to(device), initialize_statistics(PROBE, device)
    images = torch.randn(8, *PROBE.image, generator=generator).to(device)
    logits = engine.forward(weights, statistics, images, 0.5)
    gradient = engine.backward(torch.randn(logits.shape, generator=generator).to(device))
    predictions = engine.predict(weights, statistics, images)
    results = {"logits": logits, "gradients": gradient, "BN statistics": statistics, "predictions": predictions}
    return {name: tensor.cpu() for name, tensor in results.items()}


def verify_device(device: torch.device) -> None:
    """Raise InputError unless a forward and backward pass on `device` matches the CPU's."""
    try:
        actual = _run_probe(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"--device {device} cannot run a training step ({error}). Use --device cpu.") from None
    for name, expected in _run_probe(torch.device("cpu")).items():
        relative_error = float((actual[name] - expected).norm() / expected.norm())
        if not relative_error < PROBE_TOLERANCE:
            raise InputError(
                f"--device {device} computes {name} that differ from the CPU's by {relative_error:.0%}."
                " Use --device cpu."
            )
