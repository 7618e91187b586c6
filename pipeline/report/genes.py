"""The frequency of each gene's choices over the generations, as stacked area charts."""

import math
import re
from collections import Counter, defaultdict
from itertools import batched
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

from pipeline.report.history import History, TraitValue
from pipeline.report.style import OPERATION_COLOURS, format_operation

MAX_PERIOD_COUNT = 12
MIN_PERIOD_CHILDREN = 12  # with fewer, the frequencies are mostly noise
MAX_LEGEND_SIZE = 8  # more numeric choices are merged into ranges
TITLES = {
    "op": "Operation",
    "ratio": "Bottleneck ratio",
    "compr": "Compression",
    "inputs": "Number of inputs",
    "stem": "Stem width",
    "head": "Head width",
    "hidden": "Hidden width",
    "expand": "Sum of the expansion widths",
}


class Panel(NamedTuple):
    trait: str
    bands: list[tuple[str, str]]  # a colour and a polygon in a box of 100 x 100
    best: TraitValue  # the best child's choice


class Family(NamedTuple):
    """Traits that take the same choices, such as the operations of all layers."""

    title: str
    legend: dict[TraitValue, tuple[str, str]]  # the label and the colour of each choice, shared within a range
    panels: list[Panel]

    @property
    def legend_entries(self) -> list[tuple[str, str]]:
        return list(dict.fromkeys(self.legend.values()))


def get_family_name(trait: str) -> str:
    """Return `op` for `b2.op3`."""
    return re.sub(r".*\.|\d+$", "", trait)


def format_trait(trait: str, value: TraitValue) -> str:
    return format_operation(int(value)) if get_family_name(trait) == "op" else str(value)


def compute_gene_frequencies(history: History) -> list[Family]:
    periods = history.split_periods(min(MAX_PERIOD_COUNT, max(2, len(history.scored) // MIN_PERIOD_CHILDREN)))
    if len(periods) < 2 or not history.best:
        return []
    counts: dict[str, list[Counter[TraitValue]]] = defaultdict(list)
    for period in periods:
        rows = [history.get_traits(child) for child in period]
        for trait in rows[0]:
            counts[trait].append(Counter(row[trait] for row in rows))
    members = defaultdict(list)
    for trait in counts:
        members[get_family_name(trait)].append(trait)
    best, families = history.get_traits(history.best), []
    for family, traits in members.items():
        legend = _build_legend(family, {value for trait in traits for period in counts[trait] for value in period})
        if len(legend) > 1:
            panels = [Panel(trait, _build_bands(counts[trait], legend), best[trait]) for trait in traits]
            families.append(Family(TITLES.get(family, family.capitalize()), legend, panels))
    return families


def _build_legend(family: str, values: set[TraitValue]) -> dict[TraitValue, tuple[str, str]]:
    ordered = sorted(values, key=lambda value: (isinstance(value, str), value))
    if family == "op":
        return {value: (format_trait(family, value), OPERATION_COLOURS[int(value)]) for value in ordered}
    is_numeric = not any(isinstance(value, str) for value in ordered)
    group_size = math.ceil(len(ordered) / MAX_LEGEND_SIZE) if is_numeric else 1
    groups = list(batched(ordered, group_size))
    ramp = map(to_hex, colormaps["Blues"](np.linspace(0.2, 0.92, len(groups))))
    return {
        value: (f"{group[0]} to {group[-1]}" if len(group) > 1 else str(value), colour)
        for group, colour in zip(groups, ramp, strict=True)
        for value in group
    }


def _build_bands(
    periods: list[Counter[TraitValue]], legend: dict[TraitValue, tuple[str, str]]
) -> list[tuple[str, str]]:
    """Each polygon extends to the bottom edge, so the tallest comes first."""
    colours = list(dict.fromkeys(colour for _, colour in legend.values()))
    counts = np.zeros((len(colours), len(periods)))
    for index, period in enumerate(periods):
        for value, count in period.items():
            counts[colours.index(legend[value][1]), index] += count
    heights, positions = 100 * counts.cumsum(axis=0) / counts.sum(axis=0), np.linspace(0, 100, len(periods))
    outlines = (" ".join(f"{x:.0f},{100 - y:.0f}" for x, y in zip(positions, row, strict=True)) for row in heights)
    bands = zip(colours, outlines, counts.any(axis=1), strict=True)
    return [(colour, f"0,100 {outline} 100,100") for colour, outline, is_used in bands if is_used][::-1]
