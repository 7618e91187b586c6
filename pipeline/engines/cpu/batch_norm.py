"""The serial work before and after a step: per-channel BN arithmetic, and reducing the threads' sums in order."""

import numpy as np

from pipeline.engines.cpu.activations import HARDSIGMOID_GAIN, HARDSIGMOID_OFFSET
from pipeline.engines.cpu.arguments import (
    ABSENT,
    FIRST_SUM,
    INVERSE_STD,
    MEAN,
    NORM_MEAN,
    OFFSET,
    PIVOT,
    SCALE,
    SECOND_SUM,
    SHIFT,
    SLOPE,
    SUMS,
    VARIANCE,
    Batch,
    Step,
    get_buffer,
    get_channel,
    get_range,
    load_view,
)
from pipeline.engines.cpu.launch import Kernel
from pipeline.engines.cpu.simd import LANES, as_float_pointer
from pipeline.models.module import BATCH_NORM_EPSILON


@Kernel
def compute_norm_coefficients(step: Step, batch: Batch, part: int, part_count: int) -> None:
    """Write each input's BN or bias in the form `value * scale + shift`, and update the running statistics."""
    weights, count = as_float_pointer(batch.weights), batch.image_count * step.height * step.width
    momentum = as_float_pointer(batch.momentum)[0]
    for index in range(step.input_count):
        view = load_view(step, batch, index)
        means, variances = (
            as_float_pointer(batch.means + 4 * view.statistics_start),
            as_float_pointer(batch.variances + 4 * view.statistics_start),
        )
        for channel in range(view.channels):
            scale, mean, inverse_std = 1.0, 0.0, 1.0
            if view.scale_start != ABSENT:
                mean, variance = means[channel], variances[channel]
                if batch.uses_batch_statistics:
                    moments = get_channel(view.moments, channel)
                    if view.updates_statistics:
                        unbiased = moments[VARIANCE * LANES] * count / max(1, count - 1)
                        means[channel] = (1 - momentum) * mean + momentum * moments[MEAN * LANES]
                        variances[channel] = (1 - momentum) * variance + momentum * unbiased
                    mean, variance = moments[MEAN * LANES], moments[VARIANCE * LANES]
                inverse_std = 1 / np.sqrt(variance + BATCH_NORM_EPSILON)
                scale = weights[view.scale_start + channel] * inverse_std
            bias, norms = (
                0.0 if view.shift_start == ABSENT else weights[view.shift_start + channel],
                get_channel(view.norms, channel),
            )
            gain, offset = (HARDSIGMOID_GAIN, HARDSIGMOID_OFFSET) if view.is_hardsigmoid else (1.0, 0.0)
            norms[SCALE * LANES], norms[SHIFT * LANES] = gain * scale, gain * (bias - mean * scale) + offset
            norms[NORM_MEAN * LANES], norms[INVERSE_STD * LANES] = mean, inverse_std


@Kernel
def reduce_moments(step: Step, batch: Batch, part: int, part_count: int) -> None:
    """Write the output's batch mean and variance, reducing the threads' shifted sums in float64."""
    view, pixels = load_view(step, batch, step.input_count), step.out_height * step.out_width
    for channel in range(step.filters):
        total = squares = 0.0
        for thread in range(batch.thread_count):
            first, end = get_range(batch.image_count, thread, batch.thread_count)
            sums = get_channel(get_buffer(batch, thread, SUMS) + view.sums, channel)
            thread_pixels, pivot = (end - first) * pixels, np.float64(sums[PIVOT * LANES])
            total += sums[FIRST_SUM * LANES] + thread_pixels * pivot
            squares += sums[SECOND_SUM * LANES] + pivot * (2 * sums[FIRST_SUM * LANES] + thread_pixels * pivot)
        moments, mean = get_channel(view.moments, channel), total / (batch.image_count * pixels)
        moments[MEAN * LANES], moments[VARIANCE * LANES] = (
            mean,
            abs(squares / (batch.image_count * pixels) - mean * mean),
        )
        moments[SLOPE * LANES] = moments[OFFSET * LANES] = 0


@Kernel
def reduce_norm_gradients(step: Step, batch: Batch, part: int, part_count: int) -> None:
    """Add the gradients of each input's BN or bias to `batch.gradient`.

    With g as BN's output gradient, its input gradient is scale * (g - mean(g) - normalised * mean(g * normalised)).
    The threads wrote the first term. The others are linear in the input, and go to the feature map's SLOPE and OFFSET.
    """
    gradient, count = as_float_pointer(batch.gradient), batch.image_count * step.height * step.width
    for index in range(step.input_count):
        view = load_view(step, batch, index)
        gain = HARDSIGMOID_GAIN if view.is_hardsigmoid else 1.0
        for channel in range(0 if view.shift_start == ABSENT else view.channels):
            norms, bias_gradient, weight_gradient = get_channel(view.norms, channel), 0.0, 0.0
            for thread in range(batch.thread_count):
                sums = get_channel(get_buffer(batch, thread, SUMS) + view.sums, channel)
                bias_gradient += sums[FIRST_SUM * LANES]
                weight_gradient += sums[SECOND_SUM * LANES] * norms[INVERSE_STD * LANES]
            gradient[view.shift_start + channel] += gain * bias_gradient
            if view.scale_start != ABSENT:
                gradient[view.scale_start + channel] += gain * weight_gradient
                moments, factor = get_channel(view.moments, channel), norms[SCALE * LANES] / count
                slope = -factor * norms[INVERSE_STD * LANES] * weight_gradient
                moments[SLOPE * LANES] += slope
                moments[OFFSET * LANES] -= factor * bias_gradient + slope * norms[NORM_MEAN * LANES]
