"""A small network with every `mobile` unit, and a comparison that locates a fault in `CudaEngine`."""

from functools import partial

import torch

from pipeline.architecture import MobileArchitecture, Shape, lower_architecture
from pipeline.architecture.mobile import Convolution, Merge, MobileLayer
from pipeline.engines.reference import ReferenceEngine
from pipeline.models.parameters import get_named_views, initialize_statistics
from tests.engines import compute_relative_error

GRADIENT_TOLERANCE_FACTOR = 5  # a gradient has the rounding errors of all later units


def make_layer(position, merge, width, *convolutions):
    return MobileLayer(position, (*convolutions, Convolution("project", width)), merge)


def make_depthwise(width, kernel, stride, activation, squeeze_width=0):
    return Convolution("depthwise", width, kernel, stride, True, activation, squeeze_width=squeeze_width)


EVERY_MOBILE_UNIT = MobileArchitecture(
    Shape(13, 18, 3),
    4,
    None,
    Convolution("stem", 10, 3, 2, activation="hardswish"),
    (
        (make_layer(1, Merge.ADD, 10, make_depthwise(10, 3, 1, "relu")),),
        (
            make_layer(
                1,
                Merge.NONE,
                12,
                Convolution("expand", 18, activation="relu6"),
                make_depthwise(18, 5, 2, "hardswish", 5),
            ),
            make_layer(2, Merge.ADD, 12, make_depthwise(12, 5, 1, "none")),
        ),
        (
            make_layer(1, Merge.NONE, 9, make_depthwise(12, 3, 2, "relu6")),
            make_layer(2, Merge.CONCATENATE, 4, Convolution("expand", 7, 3, activation="hardswish")),
            make_layer(3, Merge.CONCATENATE, 5),
        ),
    ),
    (),
    (Convolution("hidden", 11, activation="hardswish", batch_norm=False),),
)


def _read_stored_outputs(engine, image_count):
    """Return each operator's output in the last pass, N x C x H x W, without its bias."""
    passes, outputs = engine.arena.graphs[engine][image_count].passes, {}
    for unit, _, (values, *_), _ in engine.layout.units:
        stored = passes.get_view("values", values)[:, values.get_channel_columns()]
        outputs[unit.name] = stored.view(image_count, *unit.output).permute(0, 3, 1, 2).double()
    return outputs


def _run_with_stored_outputs(reference, method, stored_outputs, *arguments):
    """Call `method` of `reference` with each operator's output replaced. Return its result, and the outputs' errors."""
    errors = {}

    def replace_output(name, operator, _, output):
        stored, bias = stored_outputs[name], getattr(operator, "bias", None)
        bias = 0 if bias is None else bias.detach()[:, None, None]
        errors[f"output of {name}"] = compute_relative_error(stored, output.detach() - bias)
        return output + (stored + bias - output).detach()

    hooks = [
        reference.network.get_submodule(f"{name}.operator").register_forward_hook(partial(replace_output, name))
        for name in stored_outputs.keys() - {"classifier"}
    ]
    result = getattr(reference, method)(*arguments)
    for hook in hooks:
        hook.remove()
    return result, errors


def _split_gradient(architecture, gradient):
    """Return the gradient of each unit with parameters, in the order of the backward pass."""
    units = lower_architecture(architecture)
    parts = zip(units, gradient.split([unit.param_count for unit in units]), strict=True)
    return {f"gradient of {unit.name}": part for unit, part in reversed(list(parts)) if len(part)}


def measure_unit_errors(engine, architecture, weights, images, logit_gradient):
    """Return relative errors in execution order, against stock modules in fp64 that continue from the engine's maps.

    Forward errors thus do not accumulate, and no activation flips, so the comparison is sharp even in bf16.
    """
    weights, images, logit_gradient = (tensor.to(engine.device) for tensor in (weights, images, logit_gradient))
    reference, statistics = ReferenceEngine(architecture, False), initialize_statistics(architecture, engine.device)
    expected_statistics = statistics.double()

    def compare_pass(method, *options):
        arguments = (
            weights.double(),
            statistics.double() if method == "predict" else expected_statistics,
            images.double(),
        )
        logits = getattr(engine, method)(weights, statistics, images, *options)
        stored_outputs = _read_stored_outputs(engine, len(images))
        expected, errors = _run_with_stored_outputs(reference, method, stored_outputs, *arguments, *options)
        errors["logits"] = compute_relative_error(logits, expected)
        return {f"{name} in {method}": error for name, error in errors.items()}

    errors = compare_pass("forward", 1.0)
    actual, expected = (get_named_views(architecture, weights, each) for each in (statistics, expected_statistics))
    for name in (name for name in actual if name.endswith("running_var")):
        names = name, name.replace("running_var", "running_mean")
        errors[name] = compute_relative_error(*(torch.cat([views[n] for n in names]) for views in (actual, expected)))
    actual, expected = (_split_gradient(architecture, each.backward(logit_gradient)) for each in (engine, reference))
    errors |= {name: compute_relative_error(actual[name], expected[name]) for name in actual}
    return errors | compare_pass("predict")


def assert_each_unit_matches_reference(engine, architecture, weights, images, logit_gradient, tolerance):
    errors = measure_unit_errors(engine, architecture, weights, images, logit_gradient)
    failures = [
        f"{name}: {error:.2g}"
        for name, error in errors.items()
        if not error < tolerance * (GRADIENT_TOLERANCE_FACTOR if name.startswith("gradient") else 1)
    ]
    assert not failures, f"{len(failures)} of {len(errors)} results differ. The first are:\n" + "\n".join(failures[:8])
