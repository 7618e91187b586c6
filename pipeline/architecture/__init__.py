"""The description of a network, its lowering to the unit IR, and its costs. No torch."""

from pipeline.architecture.description import (
    OPERATIONS,
    DenseArchitecture,
    InfeasibleError,
    Layer,
    LayerOptions,
    OperationCode,
    OperatorType,
    Shape,
)
from pipeline.architecture.lowering import (
    Architecture,
    count_block_macs,
    count_macs,
    count_params,
    get_backbone,
    lower_architecture,
)
from pipeline.architecture.mobile import MobileArchitecture
from pipeline.architecture.units import Unit, UnitRole

__all__ = [
    "OPERATIONS",
    "Architecture",
    "DenseArchitecture",
    "InfeasibleError",
    "Layer",
    "LayerOptions",
    "MobileArchitecture",
    "OperationCode",
    "OperatorType",
    "Shape",
    "Unit",
    "UnitRole",
    "count_block_macs",
    "count_macs",
    "count_params",
    "get_backbone",
    "lower_architecture",
]
