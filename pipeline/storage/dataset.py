"""The format of prepared data: a directory with a manifest, and memory-mappable pixels and labels for each split.

Version 1 stored each split as one Arrow record batch. Version 2 stores .npy files, and adds the images' source names.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from pydantic import BaseModel, ConfigDict, Field

from pipeline.errors import InputError
from pipeline.settings.data import DataSettings
from pipeline.storage.versioning import Document, StoredFormat, parse_record

MANIFEST_FILE = "manifest.json"
FILE_NAMES_FILE = "file-names.parquet"
CLASS_COUNTS_FILE = "class-counts.json"
CONTACT_SHEET_FILE = "contact-sheet.png"
SPLITS = ("train", "validation", "test")
BLOCK_BYTES = 1 << 22
_V1_PREPROCESSING = {"resize": "crop", "background": 255, "integer_range": None, "float_range": None}
_V1_DATA_SETTINGS: Document = {
    "max_image_size": 64,
    "resize": "crop",
    "value_range": "nominal",
    "background": 255,
    "array_alpha": True,
    "group_near_duplicates": False,
    "file_column": None,
    "label_column": None,
    "split_column": None,
    "missing_labels": [],
    "infer_splits": False,
    "merge_splits": True,
    "merge_spellings": False,
    "class_level": 1,
    "exclude": None,
}

Shape = tuple[int, int, int]


def upgrade_data_settings_v1(settings: Document, name: str = "") -> Document:
    """Return the `data.*` settings that give the same prepared data as the version 1 `settings` did."""
    is_untested = settings["mirror"] is None and name not in ("cifar10", "cifar100", "fashion-mnist")
    return _V1_DATA_SETTINGS | settings | ({"mirror": False} if is_untested else {})


def upgrade_preprocessing_v1(preprocessing: Document) -> Document:
    """Return the preprocessing that gives the same pixels as the version 1 `preprocessing` did."""
    return _V1_PREPROCESSING | preprocessing


def _upgrade_manifest_v1(manifest: Document) -> Document:
    return manifest | {
        "preprocessing": upgrade_preprocessing_v1(manifest["preprocessing"]),
        "settings": upgrade_data_settings_v1(manifest["settings"], manifest["name"]),
        "array_format": "arrow",
        "label_origin": None,
        "split_origin": None,
        "leaked_test_count": None,
    }


DATASET_FORMAT = StoredFormat((_upgrade_manifest_v1,))


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class PreprocessingRecord(_Record):
    """`pipeline.data.pixels` defines the fields."""

    height: int
    width: int
    channels: int
    resample: str
    resize: Literal["stretch", "crop"]
    background: int
    integer_range: tuple[int, int] | None
    float_range: tuple[float, float] | None


class ContentRecord(_Record):
    """What the digest covers besides pixels and labels."""

    classes: tuple[str, ...]
    preprocessing: PreprocessingRecord
    mirror: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    class_counts: dict[str, list[int]]


class ManifestRecord(ContentRecord):
    """The fields that can be None were not recorded in version 1."""

    digest: str = Field(pattern=r"^[0-9a-f]{32}$")
    array_format: Literal["arrow", "npy"]
    name: str
    settings: DataSettings
    label_origin: str | None
    split_origin: str | None
    leaked_test_count: int | None
    notes: list[str]
    skipped: list[str]


class MappedSplit(NamedTuple):
    images: np.ndarray
    labels: np.ndarray
    path: Path
    pixel_offset: int


class CorruptDatasetError(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is missing, truncated or corrupt. Delete its directory and prepare the data again.")


def get_image_shape(preprocessing: Mapping[str, Any]) -> Shape:
    return preprocessing["height"], preprocessing["width"], preprocessing["channels"]


def is_dataset_directory(path: Path) -> bool:
    return any(any(path.glob(name)) for name in ("train.arrow", "train-images.npy", CLASS_COUNTS_FILE))


def read_manifest(directory: Path) -> ManifestRecord:
    path = directory / MANIFEST_FILE
    try:
        document = json.loads(path.read_bytes())
        document = DATASET_FORMAT.upgrade_document(document, document.pop("format_version"), str(directory))
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CorruptDatasetError(path) from error
    return parse_record(ManifestRecord, document, str(path))


def write_manifest(directory: Path, manifest: ManifestRecord) -> None:
    """Write the manifest, and its class counts as a separate file for users."""
    counts = {
        name: {split: manifest.class_counts[split][label] for split in SPLITS}
        for label, name in enumerate(manifest.classes)
    }
    document = {"format_version": DATASET_FORMAT.version, **manifest.model_dump(mode="json")}
    for name, content in ((MANIFEST_FILE, document), (CLASS_COUNTS_FILE, counts)):
        (directory / name).write_bytes(json.dumps(content, indent=1, ensure_ascii=False).encode())


def write_split(directory: Path, split: str, labels: np.ndarray, pixel_blocks: Iterable[bytes], shape: Shape) -> str:
    """Write one split, streaming `pixel_blocks`, and return its checksum."""
    np.save(directory / f"{split}-labels.npy", labels.astype("<i8"))
    checksum = _start_checksum(labels)
    with (directory / f"{split}-images.npy").open("wb") as file:
        npy.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (len(labels), *shape)})
        for block in pixel_blocks:
            file.write(block)
            checksum.update(block)
    return checksum.hexdigest()


def map_split(directory: Path, manifest: ManifestRecord, split: str) -> MappedSplit:
    """Memory-map one split, and check its shape and its class counts against `manifest`."""
    shape = get_image_shape(dict(manifest.preprocessing))
    path = directory / (f"{split}.arrow" if manifest.array_format == "arrow" else f"{split}-labels.npy")
    try:
        if manifest.array_format == "arrow":
            images, labels, offset = _map_arrow_file(path, shape)
        else:
            labels = np.array(npy.open_memmap(path, "r"))
        counts = np.histogram(labels, np.arange(len(manifest.classes) + 1) - 0.5)[0].tolist()
        if (labels.dtype, labels.shape, counts) != (np.int64, (sum(counts),), manifest.class_counts[split]):
            raise CorruptDatasetError(path)
        if manifest.array_format == "npy":
            path = directory / f"{split}-images.npy"
            mapped = npy.open_memmap(path, "r")
            images, offset = np.asarray(mapped), mapped.offset
    except Exception as error:  # NumPy's header parser and Arrow raise many exception types on corrupt files.
        raise CorruptDatasetError(path) from error
    if (images.dtype, images.shape, images.flags.c_contiguous) != (np.uint8, (len(labels), *shape), True):
        raise CorruptDatasetError(path)
    return MappedSplit(images, labels, path, offset)


def _map_arrow_file(path: Path, shape: Shape) -> tuple[np.ndarray, np.ndarray, int]:
    with pa.memory_map(str(path)) as file:
        buffer = file.read_buffer()
    batch = pa.ipc.open_file(buffer).get_batch(0)
    batch.validate()
    pixels, labels = batch["image"].buffers()[1], batch["label"].to_numpy().copy()
    images = np.frombuffer(pixels, np.uint8, len(labels) * math.prod(shape)).reshape(-1, *shape)
    return images, labels, pixels.address - buffer.address


def write_file_names(directory: Path, names: Mapping[str, Sequence[str]]) -> None:
    """Write each split's source names, in the order of its images."""
    import pyarrow.parquet as pq

    columns = {
        "split": pa.concat_arrays([pa.repeat(split, len(names[split])) for split in SPLITS]),
        "index": np.concatenate([np.arange(len(names[split])) for split in SPLITS]),
        "file_name": pa.array([name for split in SPLITS for name in names[split]], pa.string()),
    }
    pq.write_table(pa.table(columns), directory / FILE_NAMES_FILE)


def read_file_names(directory: Path, manifest: ManifestRecord, split: str) -> list[str] | None:
    import pyarrow.parquet as pq

    if manifest.array_format == "arrow":
        return None
    path = directory / FILE_NAMES_FILE
    try:
        names = pq.read_table(path, columns=["file_name"], filters=[("split", "=", split)])[0].to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise CorruptDatasetError(path) from error
    if len(names) != sum(manifest.class_counts[split]):
        raise CorruptDatasetError(path)
    return names


def compute_digest(content: ContentRecord, checksums: list[str]) -> str:
    """The field names are hashed too. Version 1's implicit values are omitted, so its digests stay valid."""
    fields = content.model_dump(include=set(ContentRecord.model_fields))
    fields["preprocessing"] = dict(fields["preprocessing"].items() - _V1_PREPROCESSING.items())
    return hashlib.sha256(json.dumps([fields, checksums], sort_keys=True).encode()).hexdigest()[:32]


def verify_digest(directory: Path, manifest: ManifestRecord) -> None:
    checksums = []
    for split in SPLITS:
        mapped = map_split(directory, manifest, split)
        checksum = _start_checksum(mapped.labels)
        for block in _read_pixel_blocks(mapped):
            checksum.update(block)
        checksums.append(checksum.hexdigest())
    if compute_digest(manifest, checksums) != manifest.digest:
        raise CorruptDatasetError(directory / "*")


def _start_checksum(labels: np.ndarray) -> "hashlib._Hash":
    return hashlib.sha256(labels.astype("<i8").tobytes())


def _read_pixel_blocks(split: MappedSplit) -> Iterator[bytes]:
    # Reading through the memory map would add the whole file to this process's resident memory.
    with split.path.open("rb") as file:
        file.seek(split.pixel_offset)
        for start in range(0, split.images.nbytes, BLOCK_BYTES):
            yield file.read(min(BLOCK_BYTES, split.images.nbytes - start))
