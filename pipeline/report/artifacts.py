"""The files that are logged beside the page: each split's file names, the model's mistakes and an example image."""

from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.export.predictions import write_csv
from pipeline.report.mistakes import Mistake, list_mistakes
from pipeline.report.records import SearchRecord
from pipeline.report.results import RetrainingResult

SPLITS_FILE, MISTAKES_FILE, EXAMPLE_FILE = "splits.csv", "mistakes.csv", "example.png"


def find_example_file(search: SearchRecord) -> Path | None:
    """Return the source file of the first test image, if the source is a directory that still has it."""
    source, names = search.state.data.source, search.data.get_file_names("test")
    path = Path(source, names[0]) if names else None
    return path if path and path.is_absolute() and str(path).isprintable() and path.is_file() else None


def write_artifacts(search: SearchRecord, lead: RetrainingResult | None, directory: Path, prefix: str) -> None:
    data = search.data
    if data.get_file_names("test") is not None:
        rows = (
            (split, index, name, data.classes[label])
            for split in data.counts
            for index, (name, label) in enumerate(
                zip(data.get_file_names(split) or (), data.split(split).labels, strict=True)
            )
        )
        write_csv(directory / f"{prefix}{SPLITS_FILE}", ("split", "image_index", "file_name", "class"), rows)
    if lead:
        write_csv(directory / f"{prefix}{MISTAKES_FILE}", Mistake._fields, list_mistakes(lead.first.network, data))
    if lead and not find_example_file(search):
        pixels = np.asarray(data.split("test").images[0])
        Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(directory / f"{prefix}{EXAMPLE_FILE}")
