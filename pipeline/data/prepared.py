"""Read access to prepared data."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from pipeline.data.duplicates import count_leaked_test_images, group_stored_images
from pipeline.data.source import format_truncated_list
from pipeline.errors import InputError
from pipeline.settings.data import DataSettings
from pipeline.storage import dataset
from pipeline.storage.dataset import SPLITS, ManifestRecord, Shape

UNBALANCED_RATIO = 1.5
MAX_LISTED_CLASSES = 30


class Split(NamedTuple):
    images: np.ndarray
    """uint8, N x H x W x C, a read-only memory map. The classes are interleaved."""
    labels: np.ndarray
    """int64, N, indices into `classes`."""


def is_unbalanced(class_counts: list[int]) -> bool:
    return max(class_counts) > UNBALANCED_RATIO * min(class_counts)


@dataclass(frozen=True, repr=False)
class PreparedDataset:
    """Images of one shape in three splits, with the metadata that training and prediction need."""

    directory: Path
    manifest: ManifestRecord
    metadata_directory: Path | None = field(default=None, compare=False)
    """Where this source's file names are, if not in `directory`, which all sources with one digest share."""

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Read the manifest and check each split's structure. `verify` checks every pixel."""
        directory = Path(directory).resolve()
        prepared = cls(directory, dataset.read_manifest(directory))
        for name in SPLITS:
            prepared.split(name)
        return prepared

    def split(self, name: str) -> Split:
        """Return the split `train`, `validation` or `test`."""
        mapped = dataset.map_split(self.directory, self.manifest, _validate_split_name(name))
        return Split(mapped.images, mapped.labels)

    def get_file_names(self, split: str) -> list[str] | None:
        """Return the source name of each image in `split`: a relative path or a row. Version 1 data has none."""
        directory = self.metadata_directory or self.directory
        return dataset.read_file_names(directory, self.manifest, _validate_split_name(split))

    def verify(self) -> None:
        """Recompute the digest from the files, and raise InputError if it differs."""
        dataset.verify_digest(self.directory, self.manifest)

    def __repr__(self) -> str:
        return (
            f"PreparedDataset({self.name!r}, {len(self.classes)} classes, {self.shape}, {self.counts}, {self.digest})"
        )

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def digest(self) -> str:
        return self.manifest.digest

    @property
    def settings(self) -> DataSettings:
        return self.manifest.settings

    @property
    def classes(self) -> tuple[str, ...]:
        return self.manifest.classes

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The JSON-compatible mapping with which `preprocess_image` reproduces the stored pixels."""
        return self.manifest.preprocessing.model_dump(mode="json")

    @property
    def shape(self) -> Shape:
        """Height, width and channels."""
        return dataset.get_image_shape(self.preprocessing)

    @property
    def mean(self) -> tuple[float, ...]:
        """The mean of each channel over the training split, on the 0..255 scale."""
        return self.manifest.mean

    @property
    def std(self) -> tuple[float, ...]:
        """The standard deviation that goes with `mean`. It is 1 for a constant channel."""
        return self.manifest.std

    @property
    def mirror(self) -> bool:
        return self.manifest.mirror

    @property
    def class_counts(self) -> dict[str, list[int]]:
        return self.manifest.class_counts

    @property
    def counts(self) -> dict[str, int]:
        return {name: sum(self.class_counts[name]) for name in SPLITS}

    @property
    def unbalanced(self) -> bool:
        return is_unbalanced(self.class_counts["train"])

    @property
    def notes(self) -> list[str]:
        return self.manifest.notes

    @cached_property
    def leaked_test_count(self) -> int:
        """The number of test images with a duplicate or near-duplicate in the train or validation split."""
        if self.manifest.leaked_test_count is not None:
            return self.manifest.leaked_test_count
        images, labels = zip(*map(self.split, SPLITS), strict=True)
        splits = np.repeat(np.arange(len(SPLITS)), list(self.counts.values()))
        return count_leaked_test_images(group_stored_images(images, np.concatenate(labels)), splits)

    @property
    def summary_lines(self) -> list[str]:
        """What the steps print: the classes with their counts, the origins of labels and splits, and the notes."""
        totals = np.sum(list(self.class_counts.values()), axis=0)
        classes = [f"{name} ({total:,})" for name, total in zip(self.classes, totals, strict=True)]
        fields = {
            "Classes": format_truncated_list(classes, MAX_LISTED_CLASSES),
            "Labels": self.manifest.label_origin,
            "Splits": self.manifest.split_origin,
        }
        return [*(f"{title}: {text}." for title, text in fields.items() if text), *self.notes]


def _validate_split_name(name: str) -> str:
    if name not in SPLITS:
        raise InputError(f"There is no split {name!r}. Choose from {', '.join(SPLITS)}.")
    return name
