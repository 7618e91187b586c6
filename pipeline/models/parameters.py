"""A network's state as the two flat tensors that training uses.

`weights` is every parameter of the stock module, flattened, in order. `statistics` is 2 x channels: the running
means and the running variances of every BN, in order.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from pipeline.architecture import Architecture, OperatorType, Unit, lower_architecture
from pipeline.models.module import Network

UNIFORM_INIT_BOUND = 0.08


def initialize_parameter(
    unit: Unit,
    parameter: str,
    shape: tuple[int, ...],
    init: str,
    generator: torch.Generator,
    pretrained: Mapping[str, Tensor] | None = None,
) -> Tensor:
    """Return initial values for `unit`'s `parameter`, or for a slice of it with this `shape`."""
    if pretrained and (values := pretrained.get(f"{unit.name}.{parameter}")) is not None:
        return values[*map(slice, shape)]
    values = torch.empty(shape)
    if parameter != "operator.weight":
        return values.fill_(parameter.endswith("norm.weight"))
    if init == "uniform":
        return values.uniform_(-UNIFORM_INIT_BOUND, UNIFORM_INIT_BOUND, generator=generator)
    fan_in = math.prod(unit.parameters[parameter][1:])
    gain = 2 if unit.activate or unit.output_activation != "none" else 1 / 3 if unit.kind is OperatorType.LINEAR else 1
    return values.normal_(0, math.sqrt(gain / fan_in), generator=generator)


def initialize_weights(
    architecture: Architecture, init: str, seed: int, pretrained: Mapping[str, Tensor] | None = None
) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.cat(
        [
            initialize_parameter(unit, parameter, shape, init, generator, pretrained).flatten()
            for unit in lower_architecture(architecture)
            for parameter, shape in unit.parameters.items()
        ]
    )


def initialize_statistics(architecture: Architecture, device: torch.device | None = None) -> Tensor:
    channels = sum(sum(unit.batch_norms.values()) for unit in lower_architecture(architecture))
    return torch.stack([torch.zeros(channels, device=device), torch.ones(channels, device=device)])


def get_named_views(architecture: Architecture, weights: Tensor, statistics: Tensor) -> dict[str, Tensor]:
    """Return views of the flat tensors under the stock module's names."""
    units = lower_architecture(architecture)
    shapes = {f"{unit.name}.{parameter}": shape for unit in units for parameter, shape in unit.parameters.items()}
    chunks = weights.split([math.prod(shape) for shape in shapes.values()])
    views = {name: chunk.view(shape) for (name, shape), chunk in zip(shapes.items(), chunks, strict=True)}
    start = 0
    for unit in units:
        for norm, channel_count in unit.batch_norms.items():
            end = start + channel_count
            # `.data` gives each view its own version counter: BN updates one while autograd holds the others.
            views[f"{unit.name}.{norm}.running_mean"] = statistics[0, start:end].data
            views[f"{unit.name}.{norm}.running_var"] = statistics[1, start:end].data
            start = end
    return views


def build_module(architecture: Architecture, weights: Tensor, statistics: Tensor) -> Network:
    """Return a standalone copy on the CPU, in eval mode."""
    network = Network(architecture)
    network.load_state_dict(network.state_dict() | get_named_views(architecture, weights, statistics))
    return network.eval()
