"""What the names of directories, files and table cells say about their role: a split, a container or neither."""

import re
from collections.abc import Iterable
from functools import lru_cache

from pipeline.data.source import TEST, TRAIN, VALIDATION, AmbiguousSourceError, format_truncated_list
from pipeline.settings.data import DataSettings
from pipeline.storage.dataset import SPLITS

EVALUATION_WORDS = {"eval", "evaluation", "evaluate", "holdout"}
"""These name the test split, or the validation split if another name has the test split."""
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), TRAIN),
    **dict.fromkeys(("val", "vali", "valid", "validate", "validating", "validation", "dev", "devel"), VALIDATION),
    **dict.fromkeys(("test", "testing", "tests", "tst", *sorted(EVALUATION_WORDS)), TEST),
}
CONTAINER_WORDS = {"data", "dataset", "datasets", "image", "images", "img", "imgs"}
FILLER_WORDS = CONTAINER_WORDS | {"dir", "files", "folder", "photos", "pics", "pictures", "set", "sets", "split"}
GROUPING_WORDS = {"batch", "cam", "camera", "chunk", "day", "fold", "part", "run", "session", "shard"}
UNLABELLED_WORDS = {"inference", "pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled", "unsorted"}
AUXILIARY_NAMES = {
    *("annotations", "assets", "checkpoints", "doc", "docs", "examples", "figs", "figures", "labels", "logs", "masks"),
    *("meta", "notebooks", "output", "outputs", "plots", "previews", "results", "samples", "scripts", "src"),
    "thumbnails",
}
_COMPOUND_WORD = re.compile(f"({'|'.join(SPLIT_WORDS)})({'|'.join(sorted(FILLER_WORDS))})")
_SHARD_SUFFIX = re.compile(r"((part|shard|batch)[\W_]?)?\d+([-_]of[-_]\d+.*|[-_\d]*)$", re.IGNORECASE)


@lru_cache(1 << 16)
def split_words(name: str) -> tuple[str, ...]:
    """Return the lower-case words of `name`, without digits: `TrainSet_2` and `trainset` give train, set."""
    words: list[str] = []
    for word in re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()):
        words += match.groups() if (match := _COMPOUND_WORD.fullmatch(word)) else [word]
    return tuple(words)


def find_split(name: str) -> int | None:
    """Return the split that a name such as `seg_train` or `test-00001.parquet` contains."""
    splits = {SPLIT_WORDS[word] for word in split_words(name) if word in SPLIT_WORDS}
    if splits == {TRAIN, VALIDATION}:
        return TRAIN
    return splits.pop() if len(splits) == 1 else None


def is_plain_split_name(name: str) -> bool:
    """Whether `name` says nothing but its split: `Test_images` does, and `test tube` does not."""
    return find_split(name) is not None and all(map(str.isdigit, _get_qualifiers(name)))


def is_container_name(name: str) -> bool:
    """Whether `name` is like `images`, `data_2` or `scans_part_1`, which says nothing about a class."""
    words = set(split_words(name))
    is_numbered_group = bool(words & GROUPING_WORDS) and name[-1].isdigit()
    return is_numbered_group or (bool(words & CONTAINER_WORDS) and words <= FILLER_WORDS)


def is_unlabelled_name(name: str) -> bool:
    return not UNLABELLED_WORDS.isdisjoint(split_words(name))


def assign_splits(names: Iterable[str], location: object, settings: DataSettings) -> dict[str, int]:
    """Return the split of each of `names` that is to be read.

    Shards and spellings of one name are merged. Of different names for one split, such as `test` and `test_ood`, the
    plain one is read. If none is plain, the choice is the user's.
    """
    splits = {name: split for name in names if (split := find_split(name)) is not None}
    evaluation = [name for name in splits if EVALUATION_WORDS.intersection(split_words(name)) and splits[name] == TEST]
    if list(splits.values()).count(TEST) > len(evaluation) and VALIDATION not in splits.values():
        splits |= dict.fromkeys(evaluation, VALIDATION)
    for code, split_name in enumerate(SPLITS):
        qualifiers = {name: _get_qualifiers(name) for name, split in splits.items() if split == code}
        if len(set(qualifiers.values())) > 1 and not settings.merge_splits:
            if all(qualifiers.values()):
                raise AmbiguousSourceError(
                    f"{location} has several candidates for the {split_name} split: "
                    f"{format_truncated_list(list(qualifiers))}. Leave all but one out with data.exclude, "
                    "or set data.merge_splits=true."
                )
            splits = {name: split for name, split in splits.items() if not qualifiers.get(name)}
    return splits


def _get_qualifiers(name: str) -> tuple[str, ...]:
    """Return what distinguishes `name` from the plain name of its split, ignoring a shard number."""
    name = _SHARD_SUFFIX.sub("", name)
    words = [word for word in split_words(name) if word not in SPLIT_WORDS and word not in FILLER_WORDS]
    return (*words, *re.findall(r"\d+", name))
