"""Lowering of any architecture to units, and the costs that follow from them."""

import math
from functools import lru_cache

from pipeline.architecture.dense_lowering import lower_dense_architecture
from pipeline.architecture.description import DenseArchitecture
from pipeline.architecture.mobile import MobileArchitecture
from pipeline.architecture.mobile_lowering import lower_mobile_architecture
from pipeline.architecture.units import Unit

Architecture = DenseArchitecture | MobileArchitecture


def get_backbone(architecture: Architecture) -> str | None:
    return architecture.backbone if isinstance(architecture, MobileArchitecture) else None


@lru_cache(maxsize=256)
def lower_architecture(architecture: Architecture) -> tuple[Unit, ...]:
    """Return the units of `architecture` in execution order. Raises `InfeasibleError`."""
    if isinstance(architecture, MobileArchitecture):
        return lower_mobile_architecture(architecture)
    return lower_dense_architecture(architecture)


def count_params(architecture: Architecture) -> int:
    return sum(unit.param_count for unit in lower_architecture(architecture))


def count_macs(architecture: Architecture) -> int:
    """Count the multiply-accumulates of the convolutions and the linear layer, for one image."""
    return sum(unit.macs for unit in lower_architecture(architecture))


def count_activations(architecture: Architecture) -> int:
    """Count the input values of all units for one image, which a training step keeps for the backward pass."""
    return sum(math.prod(unit.source) for unit in lower_architecture(architecture))


def count_block_macs(architecture: Architecture) -> list[int]:
    """Count the MACs of each block's layers, without the transitions."""
    block_macs = [0] * len(architecture.blocks)
    for unit in lower_architecture(architecture):
        if unit.block_index is not None and unit.layer_index is not None:
            block_macs[unit.block_index] += unit.macs
    return block_macs
