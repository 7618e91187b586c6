"""The format of a model's weights file: the module's tensors, with `ModelMetadata` as JSON in the header."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from pipeline.errors import InputError
from pipeline.records.architecture import ArchitectureField
from pipeline.records.pretrained import BackboneSource
from pipeline.storage.dataset import upgrade_preprocessing_v1
from pipeline.storage.migrations import upgrade_architecture_v1
from pipeline.storage.versioning import Document, StoredFormat, parse_record

WEIGHTS_FILE_NAME = "weights.safetensors"
HEADER_KEY = "card"


class ModelMetadata(BaseModel):
    """Everything besides the weights that is needed to rebuild a classifier and to preprocess its input."""

    chromosome: str
    space: str
    architecture: ArchitectureField
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    preprocessing: dict[str, Any]
    data_name: str | None = None
    backbone: BackboneSource | None = None  # the pretrained weights that the training started from

    @property
    def prepared_shape(self) -> tuple[int, int, int]:
        """The shape that `preprocessing` gives. The network's own input may have another resolution."""
        return self.preprocessing["height"], self.preprocessing["width"], self.architecture.image.channels


def _upgrade_metadata_v1(metadata: Document) -> Document:
    return metadata | {
        "architecture": upgrade_architecture_v1(metadata["architecture"]),
        "preprocessing": upgrade_preprocessing_v1(metadata["preprocessing"]),
        "data_name": None,
        "backbone": None,
    }


MODEL_FORMAT = StoredFormat((_upgrade_metadata_v1,))


def write_model(path: Path, metadata: ModelMetadata, tensors: dict[str, Tensor]) -> None:
    document = {"format_version": MODEL_FORMAT.version} | metadata.model_dump(mode="json")
    path.write_bytes(safetensors.torch.save(tensors, {HEADER_KEY: json.dumps(document)}))


def read_model(path: Path, label: str) -> tuple[ModelMetadata, dict[str, Tensor]]:
    """Read a weights file of any format version. Errors name the file as `label`."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            document = json.loads((file.metadata() or {})[HEADER_KEY])
        document = MODEL_FORMAT.upgrade_document(document, document.pop("format_version"), label)
    except InputError:
        raise
    except (safetensors.SafetensorError, OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{label} has no readable {WEIGHTS_FILE_NAME} of an eblock-nas model ({error}).") from None
    return parse_record(ModelMetadata, document, label), safetensors.torch.load(path.read_bytes())
