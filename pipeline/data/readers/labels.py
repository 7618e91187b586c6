"""Interprets label cells: missing-value markers are not classes, and multi-label data is refused."""

import ast
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from pipeline.data.readers.table import Table, normalize_heading
from pipeline.data.source import AmbiguousSourceError, format_truncated_list, normalize_class_name
from pipeline.errors import InputError
from pipeline.settings.data import DataSettings

MISSING_MARKERS = {
    *("n/a", "n.a.", "nan", "-nan", "<na>", "null", "<null>", "(null)", "\\n", "(blank)", "unlabeled", "unlabelled"),
    *("#n/a", "#n/a n/a", "#na", "#nv", "#null!", "#value!", "#ref!", "#name?", "#div/0!", "#num!"),
}
"""Compared without letter case."""
AMBIGUOUS_MARKERS = {"NA", "na", "None", "?", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "missing", "undefined"}
"""These can be classes too: North America, no defect, a character."""


def create_multi_label_error(location: str, labels: Sequence[object], advice: str = "") -> InputError:
    return InputError(
        f"{location} has several labels ({format_truncated_list(labels)}), and multi-label data is not supported. "
        f"Give each image one class.{advice}"
    )


def parse_labels(table: Table, cells: list[str], heading: str, settings: DataSettings) -> list[str | None]:
    """Return each cell's label. An empty cell gives an empty string, and a missing-value marker gives None."""
    labels: dict[str, str | None] = {}
    lists = {cell: _parse_list(cell) for cell in dict.fromkeys(cells)}
    width = max(map(len, lists.values()), default=0)
    one_hot = ["0"] * (width - 1) + ["1"]
    if width > 1 and len(lists) > 1 and all(sorted(values) == one_hot for cell, values in lists.items() if cell):
        lists = {cell: [str(values.index("1"))] if cell else values for cell, values in lists.items()}
    for cell, values in lists.items():
        if len(set(values)) > 1:
            raise create_multi_label_error(table.describe_row(cells.index(cell)), values)
        labels[cell] = values[0] if values else None
    names = {name for name in labels.values() if name}
    if settings.missing_labels is None:
        missing = {name for name in names if name.casefold() in MISSING_MARKERS}
        ambiguous = names & (AMBIGUOUS_MARKERS - ({"-"} if "+" in names else set()))
        ambiguous |= {"-1"} if {"-1", "0"} <= names and "-2" not in names else set()
        if ambiguous:
            row = next(index for index, cell in enumerate(cells) if labels[cell] in ambiguous)
            raise AmbiguousSourceError(
                f"{table.describe_row(row)} has the label {labels[cells[row]]}, which may mean a class or no label. "
                f"Set data.missing_labels=\"['{labels[cells[row]]}']\" to leave such rows out, "
                "or data.missing_labels=[] to keep it as a class."
            )
    else:
        missing = names & set(settings.missing_labels)
    _check_joined_labels(table, cells, names - missing, heading)
    return [None if labels[cell] in missing else labels[cell] for cell in cells]


def _parse_list(cell: str) -> list[str]:
    """Return the items of a cell such as `['cat']` or `{"choices": ["cat"]}`, or else the cell itself."""
    if cell.startswith(("[", "{")) and len(cell) < 10_000:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(cell)
            if isinstance(value, dict) and len(value) == 1:
                (value,) = value.values()
            if isinstance(value, list | str):
                return list(map(normalize_class_name, [value] if isinstance(value, str) else value))
    return [normalize_class_name(cell)]


def _check_joined_labels(table: Table, cells: list[str], names: set[str], heading: str) -> None:
    """Raise for a label such as `cat|dog` that joins other labels.

    Spaces, commas and slashes also occur inside class names, such as `hot dog`, so there every part must be a label.
    """
    is_plural = normalize_heading(heading) in ("labels", "tags", "classes")
    for separator in "|;,+/ ":
        parts = {name: [part.strip() for part in name.split(separator) if part.strip()] for name in sorted(names)}
        counts = Counter(part for items in parts.values() for part in set(items))
        is_list_separator = separator in "|;" or (is_plural and len(set(map(len, parts.values()))) > 2)
        for name, items in parts.items():
            is_shared = is_list_separator and any(counts[item] > 1 for item in items) and not re.search(r"&\w+;", name)
            if len(set(items)) > 1 and (is_shared or names.issuperset(items)):
                row = next(index for index, cell in enumerate(cells) if name in normalize_class_name(cell))
                raise create_multi_label_error(table.describe_row(row), items)
