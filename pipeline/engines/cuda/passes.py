"""A network's forward and backward passes for one batch size: its tensors in the arena, and its kernel launches."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pipeline.architecture import OperatorType, Unit
from pipeline.engines.cuda import batch_norm, convolution, depthwise, elementwise, pooling
from pipeline.engines.cuda.activations import ACTIVATION_PARAMETERS
from pipeline.engines.cuda.layout import CHANNEL_ALIGNMENT, Buffer, ColumnRange, Layout, Operand, UnitLayout
from pipeline.engines.cuda.tiling import DeviceProperties, ProblemSize, Tiling, choose_tiling
from pipeline.engines.fused import is_pointwise

BYTE_ALIGNMENT = 256
MAX_BUFFER_VALUES = 2**31 - 2**24  # the kernels use 32-bit offsets, and masked ones run past the end
# The kernels for the output, the input gradient and the weight gradient
KERNELS = {
    OperatorType.CONV: (
        convolution.compute_conv_output,
        convolution.compute_conv_input_gradient,
        convolution.compute_conv_weight_gradient,
    ),
    OperatorType.DEPTHWISE: (
        depthwise.compute_depthwise_output,
        depthwise.compute_depthwise_input_gradient,
        depthwise.compute_depthwise_weight_gradient,
    ),
    OperatorType.BLOCK_AVERAGE_POOL: (pooling.compute_pool_output, pooling.compute_pool_input_gradient, None),
    OperatorType.ADD: (elementwise.compute_add_output, elementwise.compute_add_input_gradients, None),
    OperatorType.MULTIPLY: (elementwise.compute_multiply_output, elementwise.compute_multiply_input_gradients, None),
}


@dataclass
class Launch:
    kernel: Any
    arguments: list[Any]
    tiling: Tiling

    @property
    def uses_side_stream(self) -> bool:
        """Whether this computes only a weight gradient, on which no later launch in the pass depends."""
        kernels = convolution.compute_conv_weight_gradient, depthwise.compute_depthwise_weight_gradient
        return self.kernel in kernels and not self.tiling.options.get("FUSED")

    def __call__(self) -> None:
        self.kernel[self.tiling.grid](*self.arguments, **self.tiling.options)

    @property
    def variant(self) -> object:
        """A key that is equal for launches that run the same compiled code."""
        constants = (self.arguments[index] for index in self.kernel.constexprs if index < len(self.arguments))
        lengths = (len(argument) for argument in self.arguments if isinstance(argument, tuple))
        source = self.arguments[0]
        return self.kernel, source.dtype, source.device, *constants, *lengths, *self.tiling.options.items()

    def compile(self) -> Any:
        return self.kernel.warmup(*self.arguments, grid=self.tiling.grid, **self.tiling.options)


def _bind_window(unit: Unit) -> dict[str, Any]:
    return {
        "channels": unit.source.channels,
        "height": unit.source.height,
        "width": unit.source.width,
        "image_pixels": unit.source.height * unit.source.width,
        "out_height": unit.output.height,
        "out_width": unit.output.width,
        "kernel_height": unit.kernel[0],
        "kernel_width": unit.kernel[1],
        "log2_stride": unit.stride.bit_length() - 1,
        "dilation": unit.dilation,
        "SPATIAL": not is_pointwise(unit),
        "SIZE": unit.kernel[0],
        "STRIDE": unit.stride,
        "OUTPUT_NORM": unit.output_norm,
    }


class Passes:
    def __init__(
        self,
        layout: Layout,
        image_count: int,
        dtype: torch.dtype,
        properties: DeviceProperties,
        reserve: Callable[[int], Tensor],
    ) -> None:
        """`reserve(size)` returns working memory of at least `size` bytes."""
        self.layout, self.image_count, self.properties = layout, image_count, properties
        table_pitch, size = layout.table_pitch, layout.packed_size
        shapes: dict[Any, tuple[torch.dtype, tuple[int, ...]]] = {
            "packed": (torch.float32, (size,)),
            "rounded": (dtype, (size,)),
            "packed gradient": (torch.float32, (size,)),
            "norms": (torch.float32, (4, table_pitch)),
            "sums": (torch.float32, (batch_norm.REPLICAS.value, 6, table_pitch)),
        }
        for buffer in layout.buffers:
            if self._count_pixels(buffer) * buffer.pitch > MAX_BUFFER_VALUES:
                raise torch.OutOfMemoryError(
                    f"A feature map of {image_count} images has more than {MAX_BUFFER_VALUES:,} values."
                )
            shapes["values", buffer] = shapes["gradient", buffer] = dtype, (self._count_pixels(buffer), buffer.pitch)
        for output in (unit_layout.output.values for unit_layout in layout.units):
            if output.buffer.feature_map_count > 1:
                shape = self._count_pixels(output.buffer), output.columns
                shapes["final_gradient", output.global_start] = dtype, shape
        sizes = [tensor_dtype.itemsize * math.prod(shape) for tensor_dtype, shape in shapes.values()]
        padded_sizes = [size + -size % BYTE_ALIGNMENT for size in sizes]
        pieces = reserve(sum(padded_sizes))[: sum(padded_sizes)].split(padded_sizes)
        self.tensors = {
            name: piece[:size].view(tensor_dtype).view(shape)
            for (name, (tensor_dtype, shape)), piece, size in zip(shapes.items(), pieces, sizes, strict=True)
        }
        self.packed, self.packed_gradient = self.tensors["packed"], self.tensors["packed gradient"]
        self.norms = self.tensors["norms"]
        self.normalised_buffers = {
            operand.values.buffer
            for unit_layout in layout.units
            for operand in unit_layout.inputs
            if operand.norm_start >= layout.unscaled_columns
        }

    def _count_pixels(self, buffer: Buffer) -> int:
        return self.image_count * buffer.height * buffer.width

    def get_view(self, role: str, column_range: ColumnRange) -> Tensor:
        """Return the "values" or the "gradient" (`role`) of `column_range`, as pixels x columns."""
        return self.tensors[role, column_range.buffer].narrow(1, column_range.start, column_range.columns)

    def _bind_operand(self, operand: Operand) -> dict[str, Any]:
        (values, norm_start, activation), sums = operand, self.tensors["sums"][0, 0]
        parameters = ACTIVATION_PARAMETERS.get(activation, ())  # a gate's hard sigmoid is built into its kernels
        return {
            "source": self.get_view("values", values),
            "gradient": self.get_view("gradient", values),
            "norms": self.norms[0, norm_start:],
            "parameters": self.packed[norm_start:],
            "source_sums": sums[values.global_start :],
            "norm_sums": sums[norm_start:],
            "activation": parameters if self.layout.is_mobile else parameters[:1],
            "has_norm": int(norm_start > 0),
            "pitch": values.buffer.pitch // CHANNEL_ALIGNMENT,
            "vectors": values.columns // CHANNEL_ALIGNMENT,
            "pixels": self._count_pixels(values.buffer),
        }

    def _bind_unit(self, unit_layout: UnitLayout) -> dict[str, Any]:
        """Return the arguments of this unit's kernels, by parameter name."""
        (unit, (source, *others), (output, *_), weight_start), tensors = unit_layout, self.tensors
        return {
            **self._bind_operand(source),
            **{f"other_{name}": value for other in others for name, value in self._bind_operand(other).items()},
            **_bind_window(unit),
            "output": self.get_view("values", output),
            "out_gradient": self.get_view("gradient", output),
            "final_gradient": tensors.get(("final_gradient", output.global_start), tensors["gradient", output.buffer]),
            "weights": tensors["packed" if unit.kind is OperatorType.DEPTHWISE else "rounded"][weight_start:],
            "weight_gradient": self.packed_gradient[weight_start:],
            "out_sums": tensors["sums"][0, 0, output.global_start :],
            "table_pitch": self.layout.table_pitch // CHANNEL_ALIGNMENT,
            "out_pitch": output.buffer.pitch // CHANNEL_ALIGNMENT,
            "out_vectors": output.columns // CHANNEL_ALIGNMENT,
            "out_pixels": self._count_pixels(output.buffer),
            "images": self.image_count,
            "needs_input_gradient": source.values.buffer is not self.layout.image.buffer,
        }

    def _make_launch(self, kernel: Any, bound: dict[str, Any], **changes: Any) -> Launch:
        bound = bound | changes
        problem = ProblemSize(
            pixels=bound["pixels"],
            columns=bound["vectors"] * CHANNEL_ALIGNMENT,
            out_pixels=bound["out_pixels"],
            out_columns=bound["out_vectors"] * CHANNEL_ALIGNMENT,
            taps=bound["kernel_height"] * bound["kernel_width"],
            images=self.image_count,
            width=bound["width"],
            out_width=bound["out_width"],
            needs_input_gradient=bound["needs_input_gradient"],
            is_mobile=self.layout.is_mobile,
            properties=self.properties,
        )
        tiling = choose_tiling(kernel, problem)
        arguments = [bound[name] for name in kernel.arg_names if name not in tiling.options]
        return Launch(kernel, arguments, tiling)

    @cached_property
    def _bound_units(self) -> list[dict[str, Any]]:
        return list(map(self._bind_unit, self.layout.units))

    @cached_property
    def _patch_launch(self) -> Launch:
        stem = self._bound_units[0]
        patches = {"output": stem["source"], "out_vectors": stem["vectors"], **_bind_window(self.layout.stem)}
        return self._make_launch(convolution.extract_patches, stem, **patches)

    def build_image_step(self, images: Tensor) -> Callable[[], object]:
        """Return the step that copies `images`, N x H x W x C, into the arena. No graph can contain it."""
        if self.layout.is_mobile:
            return replace(
                self._patch_launch, arguments=[images.float().contiguous(), *self._patch_launch.arguments[1:]]
            )
        return lambda: self._bound_units[0]["source"].zero_()[:, : images.shape[-1]].copy_(images.flatten(0, 2))

    def build_forward_steps(self, training: bool) -> list[Callable[[], object]]:
        """Return the steps from the image and `packed` to the features. Eval mode reads its moments from `norms`."""
        layout, tensors, compute_norm = self.layout, self.tensors, batch_norm.compute_norm_coefficients
        unscaled = self.norms[:, : layout.unscaled_columns]
        biases = self.packed[layout.table_pitch :][: layout.unscaled_columns]
        steps: list[Callable[[], object]] = [
            lambda: tensors["rounded"].copy_(tensors["packed"]),
            lambda: (unscaled.zero_(), unscaled[batch_norm.SCALE.value].fill_(1)),
            lambda: unscaled[batch_norm.SHIFT.value].copy_(biases),
        ]
        if training:
            steps.append(tensors["sums"].zero_)
        elif vectors := (layout.norm_columns - layout.unscaled_columns) // CHANNEL_ALIGNMENT:
            all_norms = self._bind_operand(Operand(layout.image, layout.unscaled_columns)) | {"vectors": vectors}
            steps.append(self._make_launch(compute_norm, self._bound_units[0] | all_norms, training=0))
        for (unit, _, output, _), bound in zip(layout.units, self._bound_units, strict=True):
            if training and unit.norm:
                steps.append(self._make_launch(compute_norm, bound, training=1))
            is_global_pool = layout.is_mobile and unit.kind is OperatorType.BLOCK_AVERAGE_POOL
            kernel = pooling.compute_global_pool_output if is_global_pool else KERNELS[unit.kind][0]
            collect_moments = training and output.values.buffer in self.normalised_buffers
            steps.append(self._make_launch(kernel, bound, collect_moments=int(collect_moments)))
            if training and unit.output_norm:
                steps.append(self._make_launch(compute_norm, bound | self._bind_operand(output), training=1))
        return steps

    def build_backward_steps(self) -> list[Callable[[], object]]:
        """Return the steps from the features' gradient to `packed_gradient`."""
        layout = self.layout
        steps: list[Callable[[], object]] = [self.packed_gradient.zero_]
        written_buffers: set[Buffer] = set()
        for (unit, inputs, output, _), bound in zip(layout.units[::-1], self._bound_units[::-1], strict=True):
            source, out_buffer = inputs[0].values, output.values.buffer
            _, input_kernel, weight_kernel = KERNELS[unit.kind]
            if out_buffer.feature_map_count > 1 or out_buffer in self.normalised_buffers:
                steps.append(self._make_launch(batch_norm.finalize_gradient, bound))
            if source.buffer not in written_buffers and source.columns < source.buffer.columns:
                steps.append(self.tensors["gradient", source.buffer].zero_)
                written_buffers.add(source.buffer)
            accumulate = source.buffer in written_buffers
            bound = bound | {"accumulate": int(accumulate), "ACCUMULATE": accumulate}
            launches = [self._make_launch(weight_kernel, bound)] if weight_kernel else []
            if bound["needs_input_gradient"] and all(launch.uses_side_stream for launch in launches):
                launches.append(self._make_launch(input_kernel, bound))
            steps += launches
            written_buffers.update(operand.values.buffer for operand in inputs)
        norm_gradients = self.packed_gradient[: 2 * layout.table_pitch].view(2, -1)
        replicas = self.tensors["sums"][:, -2:]
        return [*steps, lambda: torch.sum(replicas, 0, out=norm_gradients)]
