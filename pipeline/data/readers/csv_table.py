"""Reads CSV files, lists of a path and a label, and .xlsx workbooks, as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

from pipeline.data.listing import IMAGE_SUFFIXES, is_image_name
from pipeline.data.readers.names import is_plain_split_name
from pipeline.data.readers.table import FILE_HEADINGS, SAMPLE_ROWS, Table, check_table_size, normalize_heading
from pipeline.errors import InputError

DELIMITERS = "\t;,|"
SAMPLE_CHARACTERS = 1 << 16
_PATH_FIRST = re.compile(rf"(.*?\.(?:{'|'.join(sorted(IMAGE_SUFFIXES))}))\s+(.+)", re.IGNORECASE)

Row = tuple[int, list[str]]
"""A line number and its cells."""


class _Header(NamedTuple):
    headings: list[str]
    first_data_line: int


def read_text(path: Path) -> tuple[str, str]:
    """Return the text of a table, and a note if its encoding was guessed."""
    from bs4 import UnicodeDammit  # slow to import

    check_table_size(path.stat().st_size, path)
    text = UnicodeDammit(path.read_bytes() or b"\n", user_encodings=["utf-8", "cp1252"])
    encoding = text.original_encoding or "utf-8"
    note = f"{path.name} was read as {encoding} text. If names look wrong, save it as UTF-8."
    return text.unicode_markup or "", "" if encoding.startswith("utf") else note


def read_csv_table(path: Path, file_heading: str | None) -> list[Table]:
    """Return the table in `path`, or none if no column has image names."""
    text, note = read_text(path)
    try:
        samples = {mark: list(islice(_parse_csv(text[:SAMPLE_CHARACTERS], mark), SAMPLE_ROWS)) for mark in DELIMITERS}
        delimiters = [mark for mark, sample in samples.items() if _find_header(sample, file_heading)]
        # A wrong delimiter divides only the rows that happen to contain it.
        delimiter = max(delimiters, key=lambda mark: sum(len(cells) > 1 for _, cells in samples[mark]), default=None)
        table = _build_table(path, _parse_csv(text, delimiter) if delimiter else _parse_list(text), file_heading)
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as CSV ({error}). Look for an unclosed quote.") from error
    if table is None:
        return []
    table.note = note
    return [table]


def read_workbook(path: Path, file_heading: str | None) -> list[Table]:
    """Return a table for each visible sheet that has image names."""
    from openpyxl import load_workbook  # slow to import

    tables = []
    try:
        with ZipFile(path) as archive:
            check_table_size(sum(member.file_size for member in archive.infolist()), path)
        with closing(load_workbook(path, read_only=True, data_only=True)) as workbook:
            for sheet in (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"):
                sheet.reset_dimensions()  # Some programs store wrong dimensions, which would drop rows.
                rows = (["" if cell is None else str(cell) for cell in row] for row in sheet.values)
                if table := _build_table(path, _strip_rows(enumerate(rows, 1)), file_heading):
                    table.row_unit, table.sheet = "row", sheet.title if len(workbook.worksheets) > 1 else ""
                    tables.append(table)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on the errors of its zip and XML parsers.
        raise InputError(f"{path} is truncated, corrupt or not an .xlsx file ({error}). Save it again.") from error
    return tables


def _strip_rows(rows: Iterable[Row]) -> Iterator[Row]:
    stripped = ((line, [cell.strip() for cell in cells]) for line, cells in rows)
    return (row for row in stripped if any(row[1]))


def _parse_csv(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return _strip_rows((reader.line_num, cells) for cells in reader)


def _parse_list(text: str) -> Iterator[Row]:
    """Split lines such as `my photos/1.png golden retriever`, in which both the path and the label may have spaces."""

    def split_line(line: str) -> list[str]:
        line = line.strip(DELIMITERS + ' "')
        if match := _PATH_FIRST.fullmatch(line.replace('"', "")):
            words = match[2].split()
            is_fields = all(word.isdigit() or is_plain_split_name(word) for word in words[1:])
            return [match[1], *(words if is_fields and (words[0].isdigit() or not words[-1].isdigit()) else [match[2]])]
        return line.split(maxsplit=1) if is_image_name(line) else line.split()

    return _strip_rows(enumerate(map(split_line, text.splitlines()), 1))


def _find_header(sample: list[Row], file_heading: str | None) -> _Header | None:
    """The headings are above the first row that names an image, perhaps under a title, or there are none."""
    file_headings = {normalize_heading(file_heading)} if file_heading else set(FILE_HEADINGS)
    rows = [(line, cells) for line, cells in sample if sum(map(bool, cells)) > 1]
    above = list(takewhile(lambda row: not any(map(is_image_name, row[1])), rows))
    known = [(line, cells) for line, cells in above if file_headings.intersection(map(normalize_heading, cells))]
    if len(above) == len(rows):  # The names have no extensions, so only a heading can identify them.
        return _Header(known[0][1], known[0][0] + 1) if known else None
    if above:
        line, headings = (known or above)[-1]
        return _Header(headings, line + 1)
    line, cells = rows[0]
    headings = [f"column {index + 1}" if cell else "" for index, cell in enumerate(cells)]
    if len(cells) > 2:
        headings = ["split" if is_plain_split_name(cell) else name for name, cell in zip(headings, cells, strict=True)]
    return _Header(headings, line)


def _build_table(path: Path, rows: Iterator[Row], file_heading: str | None) -> Table | None:
    sample = list(islice(rows, SAMPLE_ROWS))
    header = _find_header(sample, file_heading)
    if header is None:  # Perhaps a list of image names without labels.
        first_line = next((line for line, cells in sample if is_image_name(cells[0])), None)
        if first_line is None or sum(is_image_name(cells[0]) for _, cells in sample) < len(sample) / 2:
            return None
        header = _Header(["file"], first_line)
    table = Table(path, header.headings, [[] for _ in header.headings], [])
    for line, cells in chain(sample, rows):
        if cells == header.headings or (line < header.first_data_line and not any(map(is_image_name, cells))):
            continue
        if any(cells[len(header.headings) :]):
            raise InputError(
                f"{path} line {line} has more cells than headings. Put quotes around text that contains the delimiter. "
                "If the cells are further labels, this is multi-label data, which is not supported."
            )
        if any("\n" in cell and any(map(is_image_name, re.split(r"[\s;,|]", cell))) for cell in cells):
            raise InputError(f"{path} line {line} ends a cell that spans other rows. Look above for an unclosed quote.")
        for column, cell in zip(table.columns, chain(cells, [""] * len(table.columns)), strict=False):
            column.append(cell)
        table.row_numbers.append(line)
    return table
