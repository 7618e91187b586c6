"""The allow-list of the GPU kernels."""

from collections.abc import Sequence

from pipeline.architecture import OperatorType, Unit
from pipeline.engines.cuda.activations import ACTIVATION_PARAMETERS
from pipeline.engines.fused import find_consumers, has_odd_kernel, has_output_transform

BINARY_OPERATORS = OperatorType.ADD, OperatorType.MULTIPLY


def has_mobile_form(units: Sequence[Unit]) -> bool:
    """Return whether BN, biases and activations follow the operators, instead of preceding them."""
    return any(map(has_output_transform, units))


def is_concatenation(unit: Unit) -> bool:
    return len(unit.inputs) > 1 and unit.kind not in BINARY_OPERATORS


def supports_operator(unit: Unit, owns_inputs: bool, consumers: Sequence[Unit]) -> bool:
    match unit.kind:
        case OperatorType.CONV:
            return has_odd_kernel(unit) and unit.stride.bit_count() == 1
        case OperatorType.DEPTHWISE:  # these kernels take no output pitch, and collect moments only for an output BN
            return (
                has_odd_kernel(unit)
                and unit.kernel[0] == unit.kernel[1]
                and (unit.stride <= 2 if unit.output_norm else unit.stride == 1 and owns_inputs)
                and unit.dilation == len(unit.inputs) == 1
                and unit.output.channels == unit.source.channels
                and not any(consumer.norm or is_concatenation(consumer) for consumer in consumers)
            )
        case OperatorType.BLOCK_AVERAGE_POOL:
            return unit.stride == unit.dilation == 1
    return unit.kind in BINARY_OPERATORS and len(set(unit.inputs)) == len(unit.inputs) == 2


def find_unsupported_mobile_unit(units: tuple[Unit, ...]) -> Unit | None:
    """Return the first unit whose inputs or output the kernels cannot lay out in the mobile form, or None."""
    if not has_mobile_form(units):
        return next((unit for unit in units if unit.kind in BINARY_OPERATORS), None)
    consumers = find_consumers(units)
    concatenated = {number for unit in units if is_concatenation(unit) for number in unit.inputs}
    for index, unit in enumerate(units[:-1]):
        readers = [units[reader] for reader in consumers[index + 1]]
        is_gate = any(reader.kind is OperatorType.MULTIPLY and reader.inputs[-1] == index + 1 for reader in readers)
        is_convolution = unit.kind in (OperatorType.CONV, OperatorType.DEPTHWISE)
        conditions = [not (unit.norm or unit.activate), is_convolution or not has_output_transform(unit)]
        if is_convolution:
            conditions.append(unit.bias != unit.output_norm)
        if is_gate:
            conditions.append(unit.bias and unit.output_activation == "hardsigmoid" and len(readers) == 1)
        else:
            conditions.append(unit.output_activation in ACTIVATION_PARAMETERS)
        if index + 1 in concatenated:  # a consumer applies one activation, and one kind of norm, to all its columns
            conditions.append(unit.kind is OperatorType.CONV and unit.output_norm and unit.output_activation == "none")
        if unit.kind is OperatorType.BLOCK_AVERAGE_POOL:  # its output keeps the padding between its inputs
            conditions.append(unit.output[:2] == (1, 1))
            conditions += [reader.kind in (OperatorType.CONV, OperatorType.LINEAR) for reader in readers]
        if unit.kind in BINARY_OPERATORS:
            conditions.append(concatenated.isdisjoint(unit.inputs))
            conditions += [consumers[number][-1] == index for number in unit.inputs]
        if 0 in unit.inputs:  # the image is stored as the stem's patches
            conditions.append(unit.kind is OperatorType.CONV and index == 0 and unit.stride <= min(unit.kernel))
        if not all(conditions):
            return unit
    return None
