"""Test architectures and assertions for the fused engines. `ReferenceEngine` defines the expected results."""

import math
from functools import partial
from itertools import pairwise
from random import Random

import torch
from torch import nn

from pipeline.architecture import DenseArchitecture, Layer, LayerOptions, Shape, count_macs
from pipeline.architecture.backbones import BACKBONES
from pipeline.engines.reference import ReferenceEngine
from pipeline.models.parameters import build_module, get_named_views, initialize_statistics, initialize_weights
from pipeline.settings import SpaceSettings
from pipeline.spaces import SPACES

EVERY_OPERATION = DenseArchitecture(
    Shape(12, 12, 3),
    5,
    10,
    (tuple(Layer(n, tuple(range(n)), 18, operation, 5) for n, operation in enumerate((1, 2, 3, 4, 5, 6, 7, 8), 1)),)
    * 2,
)
WIDE_AND_STRIDED = DenseArchitecture(
    Shape(9, 14, 3),
    3,
    24,
    ((Layer(1, (0,), 83, 11, 37, 2), Layer(2, (0,), 7, 4, 50, 2), Layer(3, (0, 2), 70, 7, 17, 2)),),
)
EMPTY_BLOCKS = DenseArchitecture(Shape(7, 7, 1), 2, 8, ((), (Layer(2, (0,), 4, 6, 4),), ()))
IMAGES = [Shape(8, 8, 3), Shape(13, 9, 1), Shape(16, 16, 3), Shape(5, 11, 4), Shape(50, 17, 3), Shape(3, 3, 1)]
LAYER_OPTIONS = [{}, {"transition": "paper"}, {"batch_norm": False}, {"activation": "none"}]
GROWTH_SETTINGS = {"ops": {"growth": 6}, "elastic": {"growth": (4, 8, 18)}, "wired": {"growth": (5, 12, 24, 33)}}
DEFAULT_BACKBONES = "mobilenetv3_small_050", "mobilenetv2_100", "mobilenetv4_conv_small"
RELU_MARGIN = 2e-5
# The inputs at which each activation's derivative is discontinuous
BREAKPOINTS = {nn.ReLU: (0,), nn.ReLU6: (0, 6), nn.Hardswish: (-3, 3), nn.Hardsigmoid: (-3, 3)}


def sample_architecture(kind, seed):
    random = Random(seed)
    settings = SpaceSettings(kind=kind, depth=3, **GROWTH_SETTINGS[kind], **LAYER_OPTIONS[seed % len(LAYER_OPTIONS)])
    space = SPACES[kind](settings, IMAGES[seed % len(IMAGES)], 7)
    while space.find_infeasibility(chromosome := space.sample_chromosome(random)):
        pass
    return space.decode_chromosome(chromosome)


CASES = {
    "every operation": EVERY_OPERATION,
    "wide and strided": WIDE_AND_STRIDED,
    "empty blocks": EMPTY_BLOCKS,
    "linear": EMPTY_BLOCKS._replace(layer_options=LayerOptions("none", batch_norm=False)),
} | {f"{kind} {seed}": sample_architecture(kind, seed) for kind in GROWTH_SETTINGS for seed in range(8)}


def decode_mobile_chromosome(text, image, **settings):
    space = SPACES["mobile"](SpaceSettings(kind="mobile", backbones=tuple(BACKBONES), **settings), image, 7)
    return space.decode_chromosome(space.split_genes(text))


def sample_mobile_architecture(seed):
    """Odd seeds may have a backbone."""
    random, image = Random(seed), MOBILE_IMAGES[seed % len(MOBILE_IMAGES)]
    settings = SpaceSettings(kind="mobile", backbones=tuple(BACKBONES) * (seed % 2), resolutions=(min(image[:2]),))
    space = SPACES["mobile"](settings, image, 7)
    while count_macs(architecture := space.decode_chromosome(space.sample_chromosome(random))) > 1_000_000:
        pass
    return architecture


# Every operation and merge, on maps that shrink to one pixel
SCRATCH_CHROMOSOME = "scratch,11,8,2,0/8,1,1,3,2,5,2,2,2/24,2,0,4,2,1,2/16,2,1,5,2,1,2/8,2,0,2,3/8,2,0,5,2,4,2"
MOBILE_IMAGES = [Shape(16, 16, 3), Shape(19, 27, 1), Shape(9, 9, 4)]
MOBILE_CASES = (
    {"every mobile operation": decode_mobile_chromosome(SCRATCH_CHROMOSOME, Shape(9, 13, 3))}
    | {name: decode_mobile_chromosome(f"{name},35", Shape(8, 8, 3)) for name in DEFAULT_BACKBONES}
    | {f"mobile {seed}": sample_mobile_architecture(seed) for seed in range(8)}
)
# Feature maps that the CPU kernels split into bands of rows
BANDED_CASES = {
    "banded dense": EVERY_OPERATION._replace(
        image=Shape(37, 41, 3), blocks=((Layer(1, (0,), 40, 5, 5), Layer(2, (0, 1), 24, 11, 12, 2)), ())
    ),
    "banded mobile": decode_mobile_chromosome("scratch,87,16,0,0/8,2,0,4,3,1,8/8,2,0,5,8", Shape(61, 53, 3)),
}


def make_inputs(architecture, image_count=7, seed=0):
    """Return weights with perturbed BN parameters, images, and a gradient for the logits."""
    generator = torch.Generator().manual_seed(seed)
    weights = initialize_weights(architecture, "he", seed)
    for name, view in get_named_views(architecture, weights, initialize_statistics(architecture)).items():
        if name.endswith(("norm.weight", "bias")):
            view += 0.2 * torch.randn(view.shape, generator=generator)
    images = torch.randn(image_count, *architecture.image, generator=generator)
    return weights, images, torch.randn(image_count, architecture.classes, generator=generator)


def measure_relu_margin(architecture, weights, images):
    """Return the smallest non-zero distance of an activation's input from a breakpoint, relative to its RMS."""
    engine, margins = ReferenceEngine(architecture, False), [math.inf]

    def record_margin(module, inputs):
        distances = (inputs[0][..., None] - torch.tensor(BREAKPOINTS[type(module)])).abs()
        margins.append(float(distances.where(distances > 0, math.inf).min() / inputs[0].square().mean().sqrt()))

    for module in engine.network.modules():
        if type(module) in BREAKPOINTS:
            module.register_forward_pre_hook(record_margin)
    with torch.no_grad():
        engine.forward(weights.double(), initialize_statistics(architecture).double(), images.double(), 0.1)
    return min(margins)


def make_inputs_with_relu_margin(architecture, image_count):
    """Return inputs for which fp32 rounding flips no ReLU, which would change the gradient discontinuously.

    Only the reference chooses the seed, so a fault in the engine under test cannot influence it.
    """
    for seed in range(1000):
        weights, images, logit_gradient = make_inputs(architecture, image_count, seed)
        if measure_relu_margin(architecture, weights, images) > RELU_MARGIN:
            return weights, images, logit_gradient
    raise ValueError(f"No seed gives a ReLU margin of {RELU_MARGIN}.")


def make_inputs_with_shifted_biases(architecture, image_count=12):
    """Like `make_inputs_with_relu_margin`, for networks that are so large that no seed gives a margin.

    Each bias before an activation moves slightly, to where its channel's values are farthest from the breakpoints.
    """
    weights, images, logit_gradient = make_inputs(architecture, image_count)
    network = build_module(architecture, weights, initialize_statistics(architecture)).double().train()
    shifts = torch.linspace(-0.02, 0.02, 8).double()

    def shift_bias(breakpoints, module, _, output):
        values = output.transpose(0, 1).flatten(1)[..., None, None] + shifts[:, None]
        best = shifts[(values - torch.tensor(breakpoints)).abs().amin((1, 3)).argmax(1)]
        module.bias += best
        return output + best[:, None, None]

    for unit in network.children():
        for module, activation in pairwise(unit):
            if type(activation) in BREAKPOINTS and getattr(module, "bias", None) is not None:
                module.register_forward_hook(partial(shift_bias, BREAKPOINTS[type(activation)]))
    with torch.no_grad():
        network(images.double().permute(0, 3, 1, 2))
        return nn.utils.parameters_to_vector(network.parameters()).float(), images, logit_gradient


def run_engine(engine, architecture, *inputs, device="cpu"):
    weights, images, logit_gradient = (tensor.to(device) for tensor in inputs)
    statistics = initialize_statistics(architecture).to(weights)
    logits = engine.forward(weights, statistics, images, 0.7)
    gradient = engine.backward(logit_gradient)
    predicted = engine.predict(weights, statistics, images)
    actual = {"logits": logits, "gradient": gradient, "statistics": statistics, "predicted": predicted}
    return {name: tensor.cpu() for name, tensor in actual.items()}


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-12))


def assert_matches_reference(engine, architecture, weights, images, logit_gradient, tolerance=1e-4):
    """The reference runs in float64, so the measured error is that of `engine`."""
    actual = run_engine(engine, architecture, weights, images, logit_gradient, device=engine.device)
    reference = ReferenceEngine(architecture, False)
    expected = run_engine(reference, architecture, weights.double(), images.double(), logit_gradient)
    for name in expected:
        assert compute_relative_error(actual[name], expected[name]) < tolerance, (
            name,
            compute_relative_error(actual[name], expected[name]),
        )
    # The gradient of a bias that only a BN reads is zero, apart from rounding errors.
    statistics, noise_floor = actual["statistics"], 0.1 * expected["gradient"].square().mean().sqrt()
    actual_views, expected_views = (
        get_named_views(architecture, results["gradient"], statistics) for results in (actual, expected)
    )
    for name, view in expected_views.items():
        assert (actual_views[name] - view).abs().max() <= 10 * tolerance * (view.abs().max() + noise_floor), name


def assert_bf16_is_as_close_as_autocast(make_engine, architectures, image_count=7):
    ratios = {}
    for architecture in architectures:
        inputs, engine = make_inputs(architecture, image_count), make_engine(architecture)
        exact = run_engine(ReferenceEngine(architecture, False), architecture, *inputs)
        autocast, fused = (
            run_engine(each_engine, architecture, *inputs, device=engine.device)
            for each_engine in (ReferenceEngine(architecture, True), engine)
        )
        for name, expected in exact.items():
            if expected.numel():
                ratios.setdefault(name, []).append(
                    compute_relative_error(fused[name], expected) / compute_relative_error(autocast[name], expected)
                )
    for name, values in ratios.items():
        assert 0 < math.prod(values) ** (1 / len(values)) < 1.05, (name, values)
        assert max(values) < 3, (name, values)
