"""The table of an architecture's layers and their costs."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.architecture.description import OPERATIONS, Layer
from pipeline.architecture.lowering import Architecture, lower_architecture
from pipeline.architecture.units import Unit, UnitRole


def _get_row_name(architecture: Architecture, unit: Unit) -> str:
    if unit.block_index is None:
        return unit.role.value
    if unit.layer_index is None:
        return f"transition{unit.block_index + 1}"
    return f"block{unit.block_index + 1}_layer{architecture.blocks[unit.block_index][unit.layer_index].position}"


def summarize_layers(architecture: Architecture) -> list[dict[str, Any]]:
    """Return a JSON-compatible row for the stem, each layer, each transition, the head and the classifier."""
    rows = []
    costed_units = (unit for unit in lower_architecture(architecture) if unit.role is not UnitRole.ALIGNMENT)
    for name, group in itertools.groupby(costed_units, lambda unit: _get_row_name(architecture, unit)):
        units = list(group)
        last_unit = units[-1]
        row = {
            "name": name,
            "param_count": sum(unit.param_count for unit in units),
            "macs": sum(unit.macs for unit in units),
            "output": list(last_unit.output),
        }
        if last_unit.block_index is not None and last_unit.layer_index is not None:
            layer = architecture.blocks[last_unit.block_index][last_unit.layer_index]
            if isinstance(layer, Layer):
                row |= layer._asdict() | {"operation": OPERATIONS[layer.operation].name, "inputs": list(layer.inputs)}
            else:
                row |= {
                    "operation": layer.operation_name,
                    "bottleneck": layer.expansion_width,
                    "merge": layer.merge.value,
                }
        rows.append(row)
    return rows


def format_layer_table(rows: Iterable[Mapping[str, Any]]) -> str:
    """Format the rows of `summarize_layers` as aligned text."""
    lines = [f"{'Layer':<16}{'Operation':<15}{'Bottleneck':>10}{'Output':>12}{'Parameters':>12}{'MACs':>15}  Inputs"]
    for row in rows:
        lines.append(
            f"{row['name']:<16}{row.get('operation', ''):<15}{row.get('bottleneck') or '':>10}"
            f"{'x'.join(map(str, row['output'])):>12}{row['param_count']:>12,}{row['macs']:>15,}"
            f"  {row.get('merge') or ','.join(map(str, row.get('inputs', ())))}".rstrip()
        )
    return "\n".join(lines)
