"""What the Numba and Triton engines share: the supported networks, parameter offsets and the classifier."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from pipeline.architecture import Architecture, LayerOptions, OperatorType, Unit, lower_architecture
from pipeline.engines.base import Images, load_images

# The fields that both back ends implement, check or may ignore. Any other field must have its default value.
KNOWN_UNIT_FIELDS = frozenset(
    ("inputs", "source", "norm", "activate", "kind", "kernel", "stride", "dilation", "output", "dropout")
) | {"bias", "output_norm", "output_activation", "name", "channel_groups", "role", "block_index", "layer_index"}
KNOWN_LAYER_OPTIONS = frozenset(("activation", "batch_norm", "dropout", "transition"))


def _uses_only_fields(record: Unit | LayerOptions, known_fields: frozenset[str]) -> bool:
    defaults = record._field_defaults
    return known_fields.issuperset(record._fields) or all(
        name in known_fields or (name in defaults and value == defaults[name])
        for name, value in record._asdict().items()
    )


def has_odd_kernel(unit: Unit) -> bool:
    return unit.kernel[0] % 2 == unit.kernel[1] % 2 == 1


def is_pointwise(unit: Unit) -> bool:
    return unit.kind is OperatorType.CONV and unit.kernel == (1, 1) and unit.stride == 1


def has_output_transform(unit: Unit) -> bool:
    return unit.bias or unit.output_norm or unit.output_activation != "none"


def find_consumers(units: tuple[Unit, ...]) -> dict[int, list[int]]:
    """Return, for each feature map, the indices of the units that read it, in execution order."""
    consumers = defaultdict(list)
    for index, unit in enumerate(units):
        for source in unit.inputs:
            consumers[source].append(index)
    return consumers


def move_pooling_before_convolution(lowered: tuple[Unit, ...]) -> list[Unit]:
    """Return the units without the classifier, swapping each 1x1 convolution with a pooling that is its only consumer.

    The pooling must have no BN or activation. Both operators are then linear, so the swap changes only the cost.
    """
    units, consumers = list(lowered[:-1]), find_consumers(lowered)
    for index in range(1, len(units)):
        conv, pool = units[index - 1], units[index]
        is_plain_pooling = (
            pool.kind is OperatorType.BLOCK_AVERAGE_POOL
            and pool.inputs == (index,)
            and not (pool.norm or pool.activate)
        )
        if is_plain_pooling and is_pointwise(conv) and not has_output_transform(conv) and consumers[index] == [index]:
            pooled = pool.output._replace(channels=conv.source.channels)
            units[index - 1] = conv._replace(kind=OperatorType.BLOCK_AVERAGE_POOL, kernel=pool.kernel, output=pooled)
            units[index] = pool._replace(kind=OperatorType.CONV, kernel=(1, 1), source=pooled)
    return units


class ParameterOffsets(NamedTuple):
    """Where a unit's values start in the flat tensors."""

    norm_start: int  # in the weights: BN's weight, followed by its bias
    weight_start: int  # in the weights: the operator's weight
    statistics_start: int
    end: int  # in the weights; the bias or the output BN comes last


def compute_parameter_offsets(units: Sequence[Unit]) -> list[ParameterOffsets]:
    offsets, start, statistics_start = [], 0, 0
    for unit in units:
        norm_channels = unit.norm * unit.source.channels
        offsets.append(ParameterOffsets(start, start + 2 * norm_channels, statistics_start, start + unit.param_count))
        start, statistics_start = offsets[-1].end, statistics_start + sum(unit.batch_norms.values())
    return offsets


class FusedEngine[PassContext](ABC):
    """An `Engine` whose fused kernels run every unit except the classifier."""

    supports_vector_dropout = False  # dropout of a feature map with one pixel

    def __init__(self, architecture: Architecture, device: torch.device, bf16: bool) -> None:
        if reason := self.find_unsupported(architecture, bf16):
            raise ValueError(f"{type(self).__name__} does not support {reason}. Use ReferenceEngine.")
        units = lower_architecture(architecture)
        self.image, self.classes, self.device = architecture.image, architecture.classes, device
        self.dtype = torch.bfloat16 if bf16 else torch.float32
        _, self.classifier_start, self.batch_norm_channels, self.weight_count = compute_parameter_offsets(units)[-1]
        self.saved_pass: tuple[PassContext, Tensor, Tensor] | None = None

    @classmethod
    def supports_architecture(cls, architecture: Architecture, bf16: bool) -> bool:
        return cls.find_unsupported(architecture, bf16) is None

    @classmethod
    def find_unsupported(cls, architecture: Architecture, bf16: bool) -> str | None:
        """Describe the first part of `architecture` that is not on this engine's allow-list, or return None."""
        options, units = architecture.layer_options, lower_architecture(architecture)
        if options.activation not in ("relu", "none") or not _uses_only_fields(options, KNOWN_LAYER_OPTIONS):
            return str(options)
        consumers = find_consumers(units)
        for index, unit in enumerate(units):
            if unit is units[-1]:
                is_linear = unit.kind is OperatorType.LINEAR and not (
                    unit.norm or unit.activate or has_output_transform(unit)
                )
                is_supported = is_linear and unit.inputs == (index,) and unit.source[:2] == (1, 1)
            else:
                owns_inputs = all(consumers[source] == [index] for source in unit.inputs)
                is_supported = cls.supports_unit(unit, owns_inputs, [units[i] for i in consumers[index + 1]])
            is_supported &= not unit.dropout or (cls.supports_vector_dropout and unit.output[:2] == (1, 1))
            if not is_supported or not _uses_only_fields(unit, KNOWN_UNIT_FIELDS):
                return f"the unit {unit.name}"
        return None

    @staticmethod
    @abstractmethod
    def supports_unit(unit: Unit, owns_inputs: bool, consumers: Sequence[Unit]) -> bool:
        """Return whether a kernel implements the operator of `unit`. This must be an allow-list.

        `owns_inputs` means that no other unit reads its inputs. `consumers` are the units that read its output.
        """

    @abstractmethod
    def _forward_features(
        self, weights: Tensor, statistics: Tensor, images: Tensor, momentum: float | None
    ) -> tuple[PassContext, Tensor]:
        """Return the pass's context and its fp32 features, N x channels. A `momentum` of None selects eval mode."""

    @abstractmethod
    def _owns_arena(self, context: PassContext) -> bool:
        """Return whether the shared arena still contains the feature maps of `context`."""

    @abstractmethod
    def _backward_features(self, context: PassContext, feature_gradient: Tensor, gradient: Tensor) -> None:
        """Write the gradient of all weights except the classifier's into `gradient`, which starts as zeros."""

    def _extract_features(self, weights: Tensor, statistics: Tensor, images: Images, calibrate: bool) -> Tensor:
        """A back end that supports dropout must override this."""
        return self._forward_features(weights, statistics, load_images(images), 1.0 if calibrate else None)[1]

    def _get_classifier_views(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        return weights[self.classifier_start : -self.classes].view(self.classes, -1), weights[-self.classes :]

    def _validate_inputs(self, weights: Tensor, statistics: Tensor, images: Images) -> None:
        """Raise ValueError for a wrong shape, dtype or device, because the kernels check no bounds."""
        expected = (self.weight_count,), (2, self.batch_norm_channels), (max(1, images.shape[0]), *self.image)
        shapes = tuple(tuple(tensor.shape) for tensor in (weights, statistics, images))
        if shapes != expected:
            raise ValueError(f"The weights, statistics and images have shapes {shapes}, not {expected}.")
        if any(
            (tensor.device.type, tensor.dtype) != (self.device.type, torch.float32) for tensor in (weights, statistics)
        ):
            raise ValueError(f"The weights and statistics must be fp32 and on the device {self.device}.")

    @torch.no_grad()
    def forward(self, weights: Tensor, statistics: Tensor, images: Tensor, momentum: float) -> Tensor:
        self._validate_inputs(weights, statistics, images)
        weights = weights.contiguous()
        context, features = self._forward_features(weights, statistics, images, momentum)
        self.saved_pass = context, weights, features
        return linear(features, *self._get_classifier_views(weights))

    @torch.no_grad()
    def backward(self, logit_gradient: Tensor) -> Tensor:
        if self.saved_pass is None or not self._owns_arena(self.saved_pass[0]):
            raise RuntimeError("backward must directly follow its own forward.")
        (context, weights, features), self.saved_pass = self.saved_pass, None
        gradient = torch.zeros_like(weights)
        matrix_gradient, bias_gradient = self._get_classifier_views(gradient)
        torch.mm(logit_gradient.T, features, out=matrix_gradient)
        torch.sum(logit_gradient, 0, out=bias_gradient)
        self._backward_features(context, logit_gradient @ self._get_classifier_views(weights)[0], gradient)
        return gradient

    @torch.no_grad()
    def extract_features(self, weights: Tensor, statistics: Tensor, images: Images, calibrate: bool = False) -> Tensor:
        self._validate_inputs(weights, statistics, images)
        return self._extract_features(weights.contiguous(), statistics, images, calibrate)

    @torch.no_grad()
    def predict(self, weights: Tensor, statistics: Tensor, images: Images) -> Tensor:
        return linear(
            self.extract_features(weights, statistics, images), *self._get_classifier_views(weights.contiguous())
        )
