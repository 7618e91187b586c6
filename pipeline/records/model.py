"""Where a model's files are on this machine."""

from pathlib import Path
from typing import NamedTuple


class ModelLocation(NamedTuple):
    path: Path  # of its directory or its weights file
    uri: str  # or the absolute `path` of a local model
    data_name: str | None = None  # from its run, as format version 1 did not store it
