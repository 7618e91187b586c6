"""The `predict` step, and `load_model`. What needs torch is in `_labeling`, which a worker process may run."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from pipeline.data import list_images
from pipeline.data.pixels import ImageSource
from pipeline.errors import InputError
from pipeline.export.predictions import check_csv_path, write_predictions_csv
from pipeline.records.model import ModelLocation
from pipeline.runtime.console import print_status
from pipeline.runtime.preloading import call_function
from pipeline.steps._options import LABELING_MODULE, Result, find_local_model

if TYPE_CHECKING:
    from pipeline.export.classifier import Classifier


@contextmanager
def locate_model(model: str | Path) -> Iterator[ModelLocation]:
    if path := find_local_model(model):
        yield ModelLocation(path, str(path.absolute()))
        return
    from pipeline.tracking.model_download import download_model

    with download_model(str(model)) as location:
        yield location


def load_model(model: str | Path) -> "Classifier":
    """Return the trainable module of a model URI, a retrain run id, `latest`, a model directory or a weights file."""
    from pipeline.steps._labeling import read_classifier

    with locate_model(model) as location:
        return read_classifier(location)


def _expand_sources(images: ImageSource | Iterable[ImageSource]) -> Iterator[ImageSource]:
    """Yield single images: a directory expands to its image files, and a 4-D array to its rows."""
    if isinstance(images, str | os.PathLike):
        if images == "":  # Path("") is the working directory; `reject_empty_options` does not consume iterators
            raise InputError("An image path is empty.")
        path = Path(images).expanduser()
        try:
            yield from list_images([path])
        except InputError:
            yield path  # reported with the other unreadable images
    elif isinstance(images, bytes | Image.Image) or (isinstance(images, np.ndarray) and images.ndim in (2, 3)):
        yield images
    elif isinstance(images, Iterable) and getattr(images, "ndim", 1) > 0:
        for image in images:
            yield from _expand_sources(image)
    else:
        raise InputError(f"An image must be a path, bytes, a PIL image or a NumPy array, not {type(images).__name__}.")


def predict(model: str | Path, images: ImageSource | Iterable[ImageSource], *, out: str | Path | None = None) -> Result:
    """Label image files, directories of them, encoded bytes, PIL images or arrays, with the training's preprocessing.

    Unreadable images are listed under `errors`, and raise InputError only if no image is readable. `out` is a CSV file.
    """
    csv_path = None if out is None else Path(out).expanduser()
    if csv_path:
        check_csv_path(csv_path)
    if not (sources := list(_expand_sources(images))):
        raise InputError("There are no images to label.")
    with locate_model(model) as location:
        model_fields, rows = call_function(LABELING_MODULE, "label_images", location, sources)
    errors = [row for row in rows if "error" in row]
    messages = "\n".join(f"Cannot read {row['path'] or f'image {row["index"]}'}: {row['error']}" for row in errors)
    if len(errors) == len(rows):
        raise InputError(messages)
    if errors:
        print_status(messages)
    result = model_fields | {"predictions": [row for row in rows if "error" not in row], "errors": errors}
    if csv_path:
        write_predictions_csv(csv_path, result)
    return result
