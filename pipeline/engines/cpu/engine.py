"""`NumbaEngine`: runs the calls of a `Plan` in the shared arena."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from pipeline.architecture import Architecture, OperatorType, Unit, lower_architecture
from pipeline.engines.base import Images
from pipeline.engines.cpu.activations import ACTIVATION_FIELDS
from pipeline.engines.cpu.arena import ARENA
from pipeline.engines.cpu.fusion import FusedNetwork
from pipeline.engines.cpu.inference import run_inference
from pipeline.engines.cpu.launch import run_calls
from pipeline.engines.cpu.operators import run_operator
from pipeline.engines.cpu.passes import Pass
from pipeline.engines.cpu.plan import Plan
from pipeline.engines.cpu.simd import BF16, FP32, HAS_BF16, HAS_FP32, LANES
from pipeline.engines.fused import FusedEngine, has_odd_kernel, has_output_transform

COMPILE_SECONDS = 20.0


class NumbaEngine(FusedEngine[Pass]):
    """An `Engine` for x86-64 with AVX2 and FMA."""

    supports_vector_dropout = True

    def __init__(self, architecture: Architecture, bf16: bool) -> None:
        super().__init__(architecture, torch.device("cpu"), bf16)
        self.network, self.encoding = FusedNetwork(lower_architecture(architecture)), BF16 if bf16 else FP32
        self.dropout_probability = architecture.layer_options.dropout

    @cached_property
    def training_plan(self) -> Plan:
        return Plan(self.network, self.encoding, training=True)

    @cached_property
    def inference_plan(self) -> Plan:
        return Plan(self.network, self.encoding, training=False)

    @staticmethod
    def estimate_compile_seconds() -> float:
        return 0.0 if run_operator.is_cached() else COMPILE_SECONDS

    @classmethod
    def find_unsupported(cls, architecture: Architecture, bf16: bool) -> str | None:
        if not (HAS_BF16 if bf16 else HAS_FP32):
            return f"{'bf16' if bf16 else 'fp32'} on this CPU"
        return super().find_unsupported(architecture, bf16)

    @staticmethod
    def supports_unit(unit: Unit, owns_inputs: bool, consumers: Sequence[Unit]) -> bool:
        if unit.output_activation not in ACTIVATION_FIELDS or (unit.bias and unit.output_norm):
            return False
        # A consumer applies one BN, one activation and one gate, and only one consumer can write the gate's gradient.
        is_gated = unit.dropout or unit.kind is OperatorType.MULTIPLY
        if (is_gated or has_output_transform(unit)) and any(each.norm or each.activate for each in consumers):
            return False
        if is_gated and [
            (len(each.inputs), each.kind in (OperatorType.CONV, OperatorType.LINEAR)) for each in consumers
        ] != [(1, True)]:
            return False
        if 0 in unit.inputs:
            is_plain = owns_inputs and len(unit.inputs) == 1 and not (unit.norm or unit.activate)
            return (
                is_plain and unit.kind is OperatorType.CONV and has_odd_kernel(unit) and unit.source.channels <= LANES
            )
        match unit.kind:
            case OperatorType.CONV:
                return has_odd_kernel(unit)
            case OperatorType.DEPTHWISE:
                is_plain = len(unit.inputs) == unit.dilation == 1 and unit.output.channels == unit.source.channels
                return is_plain and has_odd_kernel(unit) and unit.stride <= 2 <= min(unit.kernel)
            case OperatorType.BLOCK_AVERAGE_POOL:
                return unit.stride == unit.dilation == 1
            case OperatorType.ADD | OperatorType.MULTIPLY:  # the second input of a multiplication has one pixel
                return len(unit.inputs) == 2 and not (unit.norm or unit.activate or has_output_transform(unit))
        return False

    def _forward_features(
        self, weights: Tensor, statistics: Tensor, images: Tensor, momentum: float | None
    ) -> tuple[Pass, Tensor]:
        current = ARENA.owner = Pass(self.training_plan, weights, statistics, len(images), momentum)
        current.bind_images(len(images), images, self.dropout_probability)
        run_calls(current.plan.forward_calls, current.batch)
        return current, current.read_features()

    def _validate_inputs(self, weights: Tensor, statistics: Tensor, images: Images) -> None:
        super()._validate_inputs(weights, statistics, images)
        if not statistics[0].is_contiguous():
            raise ValueError("Each row of the statistics must be contiguous.")

    def _owns_arena(self, current: Pass) -> bool:
        return current is ARENA.owner

    def _backward_features(self, current: Pass, feature_gradient: Tensor, gradient: Tensor) -> None:
        current.write_vectors(current.plan.gradients, self.network.features, feature_gradient)
        run_calls(current.plan.backward_calls, current.batch._replace(is_backward=True, gradient=gradient.data_ptr()))
        ARENA.owner = None

    def _extract_features(self, weights: Tensor, statistics: Tensor, images: Images, calibrate: bool) -> Tensor:
        return run_inference(self.inference_plan, weights, statistics, images, calibrate)
