"""The table that every tabular format is read into, and the lookup of its columns by heading."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pipeline.data.listing import is_image_name
from pipeline.data.source import AmbiguousSourceError, format_truncated_list
from pipeline.errors import InputError

FILE_HEADINGS = (
    *("filename", "file", "filepath", "path", "image", "img", "imagename", "imagepath", "imagefile", "imageurl"),
    *("imageid", "imgid", "idcode", "id"),
)
"""In order of preference."""
MAX_TABLE_BYTES = 1 << 30
SAMPLE_ROWS = 100


class MissingColumnError(InputError):
    """A table lacks the column that a setting names."""


@dataclass
class Table:
    path: Path
    headings: list[str]
    columns: list[list[str]]
    """A cell with several values is a JSON list."""
    row_numbers: list[int]
    row_unit: str = "line"
    sheet: str = ""
    """Set only if the workbook has several sheets."""
    has_nulls: bool = False
    """Whether an empty cell is an explicit null, not an omission."""
    note: str = ""

    def __str__(self) -> str:
        return f"{self.path}{self.sheet and f' sheet {self.sheet}'}"

    def describe_row(self, index: int) -> str:
        return f"{self} {self.row_unit} {self.row_numbers[index]}"

    def has_column(self, heading: str) -> bool:
        return normalize_heading(heading) in map(normalize_heading, self.headings)

    def find_column(self, heading: str, setting: str) -> int:
        """Return the index of the column that the user named in `data.<setting>`."""
        for normalize in (str, normalize_heading):
            if normalize(heading) in (headings := list(map(normalize, self.headings))):
                return headings.index(normalize(heading))
        raise MissingColumnError(
            f"data.{setting} is {heading!r}, but {self} has the columns {format_truncated_list(self.headings, 20)}."
        )

    def find_file_column(self, heading: str | None) -> int | None:
        """Return the index of the column with image names, or None if this is not a table of images."""
        if heading:
            return self.find_column(heading, "file_column")
        headings = list(map(normalize_heading, self.headings))
        candidates = [i for i, cells in enumerate(self.columns) if any(map(is_image_name, islice(cells, SAMPLE_ROWS)))]
        if not candidates:  # The names have no extensions, so only a heading can identify them.
            return next((headings.index(name) for name in FILE_HEADINGS if name in headings), None)
        if named := [index for index in candidates if headings[index] in FILE_HEADINGS]:
            return max(named, key=lambda index: len(self.columns[index][0]))  # A path says more than a name.
        if len({self.columns[index][0].rpartition("/")[2] for index in candidates}) > 1:
            listed = format_truncated_list([self.headings[index] for index in candidates])
            raise AmbiguousSourceError(f"{self} has image names in several columns: {listed}. Set data.file_column.")
        return candidates[0]


def normalize_heading(heading: str) -> str:
    """`File name`, `file_name` and `FILENAME` are one heading. Of a nested JSON key, the last part counts."""
    return re.sub(r"[\W_]", "", heading.rpartition("/")[2].casefold())


def check_table_size(byte_count: int, path: Path) -> None:
    if byte_count > MAX_TABLE_BYTES:
        raise InputError(f"{path} is over the limit of 1 GiB for a table. Keep only the file names and labels.")
