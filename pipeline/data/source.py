"""What every reader returns: all labels and splits at once, and the images on demand."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.errors import InputError

TRAIN, VALIDATION, TEST = range(3)
MAX_CLASSES = 10_000
MAX_IMAGES = 20_000_000

SourceImage = str | bytes | np.ndarray
"""A file's path, a file's bytes, or an H x W x C array."""


class AmbiguousSourceError(InputError):
    """The source has several plausible readings. The message lists them, and the setting that selects one."""


@dataclass
class Source:
    classes: list[str]
    labels: np.ndarray
    """Indices into `classes`."""
    splits: np.ndarray
    """TRAIN, VALIDATION or TEST for each image. Unsplit data is all TRAIN."""
    iterate_images: Callable[[], Iterator[SourceImage]]
    get_name: Callable[[int], str]
    """Maps an image's index to its relative path, or to its row if it has no file."""
    label_origin: str
    split_origin: str = ""
    """The origins complete the sentences "Labels: from ..." and "Splits: ... from ..."."""
    files: Sequence[str] = ()
    """Every file whose change would change the images."""
    notes: list[str] = field(default_factory=list)
    mirror: bool | None = None
    """Whether a mirrored image keeps its label, if that is known."""


def format_truncated_list(names: Sequence[object], max_count: int = 5, separator: str = ", ") -> str:
    remainder = [f"and {len(names) - max_count:,} more"] if len(names) > max_count else []
    return separator.join([*map(str, names[:max_count]), *remainder])


def format_list_notes(lists: dict[str, Sequence[object]]) -> list[str]:
    """Return a note for each description in `lists` that has items."""
    return [f"{description}: {format_truncated_list(items)}." for description, items in lists.items() if items]


def check_image_count(image_count: int, location: object) -> None:
    if image_count > MAX_IMAGES:
        raise InputError(f"{location} has more than the limit of {MAX_IMAGES:,} images. Use a subset.")


def normalize_class_name(label: object) -> str:
    """Return one spelling of `label`, however a file system or a table stores it."""
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    text = unicodedata.normalize("NFC", escape_surrogates(text).replace("\0", "").strip())
    is_integer = re.fullmatch(r"-?\d{1,15}(\.\d+(e\+?0?\d)?|e\+0?\d)", text, re.IGNORECASE) and float(text).is_integer()
    return str(int(float(text))) if is_integer else text


def escape_surrogates(text: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, which JSON and terminals reject."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d{1,18})", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def encode_labels(labels: Iterable[object], location: object) -> tuple[list[str], np.ndarray]:
    """Return the class names in natural order (2 before 10), and each label's index into them."""
    code_by_label: dict[object, int] = {}
    codes = np.fromiter((code_by_label.setdefault(label, len(code_by_label)) for label in labels), np.int64)
    if len(code_by_label) > MAX_CLASSES:
        raise InputError(
            f"{location} has {len(code_by_label):,} classes, and the limit is {MAX_CLASSES:,}. "
            "Check that the labels are classes, not ids or measurements."
        )
    names = [normalize_class_name(label) for label in code_by_label]
    classes = sorted(set(names), key=_get_natural_sort_key)
    index_by_name = {name: index for index, name in enumerate(classes)}
    return classes, np.array([index_by_name[name] for name in names], np.int64)[codes]


def resolve_spellings(source: Source, merge: bool | None) -> Source:
    """Merge the spellings of each class into its most frequent one, keep them separate, or raise if `merge` is None."""
    counts = np.bincount(source.labels, minlength=len(source.classes))
    preferred: dict[str, str] = {}
    renamed = {}
    for label in np.argsort(-counts, kind="stable"):
        name = source.classes[label]
        key = " ".join(unicodedata.normalize("NFKC", name).split()).rstrip(".") or name
        if (spelling := preferred.setdefault(key.casefold() if len(key) > 1 else key, name)) != name:
            renamed[name] = spelling
    if not renamed or merge is False:
        return source
    if merge is None:
        name, spelling = next(iter(renamed.items()))
        example = source.get_name(int(np.argmax(source.labels == source.classes.index(name))))
        raise AmbiguousSourceError(
            f"The label {name!r} of {example} may be a misspelling of {spelling!r}. Correct it, or set "
            "data.merge_spellings=true to merge such classes or false to keep them separate."
        )
    classes, codes = encode_labels((renamed.get(name, name) for name in source.classes), "The data")
    notes = format_list_notes({"Classes were merged": [f"{name} into {target}" for name, target in renamed.items()]})
    return replace(source, classes=classes, labels=codes[source.labels], notes=source.notes + notes)


def map_labels_to_names(labels: np.ndarray, names: Sequence[object], location: object) -> list[object]:
    """Return the entry of `names`, which a file declares, for each integer in `labels`."""
    invalid = labels[~np.isin(labels, np.arange(len(names)))] if labels.dtype.kind in "iufb" else labels
    if len(invalid):
        raise InputError(
            f"{location} names {len(names)} classes, so its labels must be 0 to {len(names) - 1}, "
            f"but one is {invalid[0]}."
        )
    if len({normalize_class_name(name) for name in names}) < len(names):
        raise InputError(f"{location} gives two classes the same name. Make the names unique.")
    return [names[index] for index in labels.astype(np.int64).tolist()]


def describe_class_order(declared_names: Sequence[object], classes: list[str]) -> list[str]:
    """Return a note if `classes` are numbered differently from a file's `declared_names`."""
    if not declared_names or [normalize_class_name(name) for name in declared_names] == classes:
        return []
    listed = format_truncated_list(classes)
    return [f"Classes are numbered in the order of their names ({listed}), which is not the file's numbering."]
