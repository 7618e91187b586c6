"""The result of `predict` as text and as CSV."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pipeline.errors import InputError

CSV_COLUMNS = ("path", "label", "probability", "error")


def format_predictions(result: dict[str, Any]) -> str:
    text = "\n".join(f"{row['probability']:6.1%}  {row['label']}  {row['path']}" for row in result["predictions"])
    return text.encode(errors="backslashreplace").decode()  # a file name need not be valid UTF-8


def check_csv_path(path: Path) -> None:
    if path.suffix.lower() != ".csv":  # `--out *.png` would overwrite an image
        raise InputError(f"--out {path}: the file name must end in .csv.")
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"--out {path}: the path must be a file in an existing directory.")


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[-=+@]|[\t\r\n]", value) else value


def write_csv(path: Path, columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """Text stays text in a spreadsheet. The byte order mark makes Excel decode the file as UTF-8."""
    with path.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_STRINGS)
        writer.writerow(columns)
        writer.writerows(map(_escape_formula, row) for row in rows)


def write_predictions_csv(path: Path, result: dict[str, Any]) -> None:
    """Write one row for each image, in input order."""
    rows = sorted(result["predictions"] + result["errors"], key=lambda row: row["index"])
    write_csv(path, CSV_COLUMNS, (map(row.get, CSV_COLUMNS) for row in rows))
