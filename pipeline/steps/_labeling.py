"""The part of `predict` that needs torch: loading a model, and labelling images with it."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.data.pixels import ImageSource, preprocess_image
from pipeline.export.classifier import Classifier, ModelMetadata, load_classifier
from pipeline.export.serving import convert_pixels
from pipeline.records.model import ModelLocation
from pipeline.runtime.allocator import retain_freed_memory
from pipeline.runtime.console import print_status
from pipeline.runtime.process import is_process_owned
from pipeline.steps._options import Result

MAX_BATCH_SIZE = 256
MAX_BATCH_PIXELS = 1 << 20  # larger feature maps leave the CPU cache, and are mapped anew for each layer
MAX_CLASSES_SHOWN = 20


def read_classifier(location: ModelLocation) -> Classifier:
    """Only the weights file is parsed, so nothing is unpickled and none of the model's code runs."""
    classifier = load_classifier(location.path, location.uri)
    if classifier.metadata.data_name is None:
        classifier.metadata.data_name = location.data_name
    return classifier


def _choose_batch_size(metadata: ModelMetadata) -> int:
    pixel_count = max(math.prod(shape[:2]) for shape in (metadata.prepared_shape, metadata.architecture.image))
    return max(1, min(MAX_BATCH_SIZE, MAX_BATCH_PIXELS // pixel_count))


def _try_preprocess_image(source: ImageSource, preprocessing: dict[str, Any]) -> np.ndarray | ValueError:
    if isinstance(source, Path) and source.is_dir():
        return ValueError("the directory contains no images")
    try:
        # `preprocess_image` reads int32 as 16-bit pixels, which would make an array of 0 to 255 black.
        if isinstance(source, np.ndarray) and source.dtype.kind == "i" and not preprocessing.get("integer_range"):
            source = convert_pixels(source)
        return preprocess_image(source, preprocessing)
    except ValueError as error:
        return error


@torch.inference_mode()
def _classify_images(classifier: Classifier, sources: list[ImageSource]) -> Iterator[Result]:
    """Yield one row for each source, with either `label` and `probability` or `error`."""
    preprocess = partial(_try_preprocess_image, preprocessing=classifier.metadata.preprocessing)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for indices in batched(range(len(sources)), _choose_batch_size(classifier.metadata)):
            outcomes = list(pool.map(preprocess, (sources[index] for index in indices)))
            images = [outcome for outcome in outcomes if isinstance(outcome, np.ndarray)]
            probabilities = iter(classifier(torch.from_numpy(np.stack(images))).numpy() if images else ())
            for index, outcome in zip(indices, outcomes, strict=True):
                row: Result = {
                    "index": index,
                    "path": str(sources[index]) if isinstance(sources[index], Path) else None,
                }
                if isinstance(outcome, ValueError):
                    yield row | {"error": str(outcome)}
                else:
                    values = next(probabilities)
                    label = classifier.metadata.classes[values.argmax()]
                    yield row | {"label": label, "probability": float(values.max())}


def _describe_model(classifier: Classifier, uri: str) -> str:
    metadata = classifier.metadata
    names = ", ".join(metadata.classes[:MAX_CLASSES_SHOWN]) + ", ..." * (len(metadata.classes) > MAX_CLASSES_SHOWN)
    origin = f", trained on {metadata.data_name}" if metadata.data_name else ""
    return f"Model {uri}{origin}, with {len(metadata.classes)} classes: {names}"


def label_images(location: ModelLocation, sources: list[ImageSource]) -> tuple[Result, list[Result]]:
    """Return the fields of the result that identify the model, and one row for each source."""
    if is_process_owned.get():
        retain_freed_memory()
    classifier = read_classifier(location)
    print_status(_describe_model(classifier, location.uri))
    metadata = classifier.metadata
    model_fields = {"model_uri": location.uri, "data_name": metadata.data_name, "classes": list(metadata.classes)}
    return model_fields, list(_classify_images(classifier, sources))
