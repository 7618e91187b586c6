"""The page's colours and number formats."""

import re
from datetime import UTC, datetime

from pipeline.architecture import OperationCode
from pipeline.runtime.console import format_count

INK, MUTED, GRID = "#1c2433", "#667085", "#e6e9ef"
BLUE, ORANGE, GREEN = "#2b62d9", "#e07b1a", "#16875d"
SERIES = (BLUE, ORANGE, GREEN, "#9048c8", "#d1436a", "#1596ad", "#8a6d3b", MUTED)

# Hue by type: factorized convolutions are violet, full ones blue, depthwise ones green, and poolings yellow to red.
OPERATION_COLOURS = {
    0: "#e3e6ec",
    1: "#b892e0",
    2: "#7d4bb8",
    3: "#ec8f3a",
    4: "#a5c4f3",
    5: "#5389e6",
    6: "#93d6b0",
    7: "#3faa7c",
    8: "#186b50",
    9: "#ecc94b",
    10: "#d9586f",
    11: "#2b55b0",
    12: "#172f66",
}
COST_NAMES = {"macs": "MACs", "param_count": "parameters", "latency_ms": "latency (ms)"}
COST_NAMES |= {"flash_bytes": "flash (bytes)", "ram_bytes": "RAM (bytes)"}
MISSING = "\N{EN DASH}"


def format_operation(operation: int) -> str:
    return re.sub(r"(?<=\d)x", "\N{MULTIPLICATION SIGN}", str(OperationCode(operation)))


def format_percent(fraction: float | None, digits: int = 2) -> str:
    return MISSING if fraction is None else f"{100 * fraction:.{digits}f}%"


def format_signed(number: float | None, scale: float = 1) -> str:
    return MISSING if number is None else f"{scale * number:+.2f}".replace("-", "\N{MINUS SIGN}")


def format_cost(cost: float | None) -> str:
    """Round to three significant digits, as in 14.8M."""
    return MISSING if cost is None else format_count(float(f"{cost:.3g}"))


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def format_time(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def format_quantity(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


FILTERS = {
    "format_cost": format_cost,
    "format_duration": format_duration,
    "format_operation": format_operation,
    "format_percent": format_percent,
    "format_quantity": format_quantity,
    "format_signed": format_signed,
    "format_time": format_time,
}
