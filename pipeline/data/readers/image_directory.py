"""Reads a directory for each class, with or without a directory for each split.

The rule: skip wrappers. A directory that names a split and has class directories is a split, and then its siblings
are never classes. The classes are the first level below that has several directories. A level that does not look
like classes is refused, and `data.class_level` or `data.exclude` decides.
"""

from collections import Counter
from collections.abc import Iterator
from statistics import median

import numpy as np

from pipeline.data.readers.names import (
    AUXILIARY_NAMES,
    assign_splits,
    find_split,
    is_container_name,
    is_plain_split_name,
    is_unlabelled_name,
    split_words,
)
from pipeline.data.readers.tree import Directory, DirectoryTree
from pipeline.data.source import (
    TRAIN,
    AmbiguousSourceError,
    Source,
    encode_labels,
    format_list_notes,
    format_truncated_list,
    normalize_class_name,
)
from pipeline.errors import InputError
from pipeline.settings.data import DataSettings

MAX_AUXILIARY_FRACTION = 0.25
"""A directory with less than this fraction of its sibling's images may be unrelated to the data."""


def read_image_directory(tree: DirectoryTree, settings: DataSettings) -> Source:
    parent = _find_data_directory(tree.root, settings)
    if _has_split_directories(parent, settings):
        splits = _select_splits(parent, settings)
        class_directories = _find_classes_in_splits(splits, settings)
        split_origin = "the directories " + format_truncated_list([tree.get_relative_path(d.path) for d in splits])
    else:
        class_directories = [(directory, None) for directory in _select_classes(parent, settings)]
        split_origin = "the directories inside each class's directory"

    runs = [run for directory, split in class_directories for run in _label_directories(directory, split, settings)]
    files = [file for directory, _, _ in runs for file in directory.images]
    counts = [len(directory.images) for directory, _, _ in runs]
    classes, labels = encode_labels((name for _, name, _ in runs), parent.path)
    if len(classes) < 2:
        raise InputError(_describe_missing_classes(parent))
    return Source(
        classes=classes,
        labels=np.repeat(labels, counts),
        splits=np.repeat(np.array([split for _, _, split in runs], np.int8), counts),
        iterate_images=lambda: iter(files),
        get_name=lambda index: tree.get_relative_path(files[index]),
        label_origin=f"directory names, as in {tree.get_relative_path(files[0])}",
        split_origin=split_origin,
        files=files,
        notes=_describe_unused_files(tree, {run[0] for run in runs}, [directory for directory, _ in class_directories]),
    )


def _find_data_directory(directory: Directory, settings: DataSettings) -> Directory:
    """Return the directory whose children are the splits or the classes."""
    directory = directory.skip_wrappers()
    if settings.class_level or _has_split_directories(directory, settings):
        return directory
    candidates = [
        child for child in directory.children if any(_has_split_directories(inner, settings) for inner in child.walk())
    ]
    if len(candidates) > 1:
        raise AmbiguousSourceError(
            f"{directory.path} has several data sets with their own splits: {_format_names(candidates)}. "
            "Give the path of one, or leave the others out with data.exclude."
        )
    if candidates:
        inner = _find_data_directory(candidates[0], settings)
        _check_siblings(directory, candidates, {nested.name for nested in inner.walk()}, is_lone_split=False)
        return inner
    related = [child for child in directory.children if not _is_auxiliary(child) and not is_unlabelled_name(child.name)]
    nested = [child for child in related if len(child.skip_wrappers().children) > 1]
    if len(nested) == 1 and (len(related) == 1 or is_container_name(nested[0].name)):
        _check_siblings(directory, nested, _list_class_names(nested[0]), is_lone_split=False)
        return _find_data_directory(nested[0], settings)
    return directory


def _has_split_directories(directory: Directory, settings: DataSettings) -> bool:
    named = [child for child in directory.children if find_split(child.name) is not None]
    splits = {find_split(child.name) for child in named}
    if not (TRAIN in splits and len(splits) > 1):  # A lone `train` or `test tube` may be a class.
        named = [] if settings.class_level else [child for child in named if is_plain_split_name(child.name)]
    return any(len(names) > 1 and not all(map(is_plain_split_name, names)) for names in map(_list_class_names, named))


def _select_splits(parent: Directory, settings: DataSettings) -> dict[Directory, int]:
    """Return the split directories, the training split first."""
    named = [child for child in parent.children if find_split(child.name) is not None]
    class_names = {name for child in named for name in _list_class_names(child)}
    _check_siblings(parent, named, class_names, is_lone_split=len(named) == 1)
    # An unlabelled directory does not compete with a labelled one for its split.
    known_names = set(map(normalize_class_name, class_names))
    labelled = [d for d in named if any(normalize_class_name(i.name) in known_names for i in d.walk() if i != d)]
    by_name = assign_splits([child.name for child in labelled], parent.path, settings)
    if TRAIN not in by_name.values():
        training = [child for child in named if find_split(child.name) == TRAIN]
        raise InputError(
            _describe_missing_classes(training[0])
            if training
            else f"{parent.path} has the splits {_format_names(named)}, but no train split. Add one, or give the path "
            "of the directory to learn from."
        )
    return dict(sorted(((d, by_name[d.name]) for d in labelled if d.name in by_name), key=lambda item: item[1]))


def _check_siblings(parent: Directory, selected: list[Directory], class_names: set[str], is_lone_split: bool) -> None:
    """Raise if a child of `parent` that is not `selected` looks like part of the data."""
    others = [child for child in parent.children if child not in selected and not is_unlabelled_name(child.name)]
    class_names = {name for name in class_names if find_split(name) is None and not is_container_name(name)}
    suspects = [child for child in others if any(inner.name in class_names for inner in child.walk())]
    related = [child for child in others if not _is_auxiliary(child)]
    if is_lone_split and sum(d.image_count for d in related) >= MAX_AUXILIARY_FRACTION * selected[0].image_count:
        suspects = suspects or related
    if suspects:
        raise AmbiguousSourceError(
            f"{parent.path} has labelled images in {_format_names(selected)}, and also images in: "
            f"{_format_names(suspects)}. Move those into a split, or leave them out with data.exclude."
            + (" If all of these directories are classes, set data.class_level=1." if is_lone_split else "")
        )


def _find_classes_in_splits(splits: dict[Directory, int], settings: DataSettings) -> list[tuple[Directory, int | None]]:
    result: list[tuple[Directory, int | None]] = []
    for directory, split in splits.items():
        known_names = {normalize_class_name(known.name) for known, _ in result}
        # A held-out split may have only one of the classes, whose directory is not a wrapper.
        while len(directory.children) == 1 and normalize_class_name(directory.children[0].name) not in known_names:
            directory = directory.children[0]
        classes = _select_classes(directory, settings) if split == TRAIN else directory.children
        if not settings.class_level:
            classes = [d for d in classes if not is_unlabelled_name(d.name) and not is_container_name(d.name)]
        result += [(class_directory, split) for class_directory in classes]
    return result


def _select_classes(parent: Directory, settings: DataSettings) -> list[Directory]:
    """Return the children of `parent` that are classes, or raise if that reading is doubtful."""
    children = parent.children
    split_directories = [child for child in children if is_plain_split_name(child.name)]
    splits = {find_split(child.name) for child in children}
    if len(children) < 2 or (None not in splits and TRAIN in splits and len(splits) > 1):
        raise InputError(_describe_missing_classes(next((d for d in children if find_split(d.name) == TRAIN), parent)))
    if settings.class_level:
        return children

    min_count = MAX_AUXILIARY_FRACTION * median(child.image_count for child in children)
    children = [
        child
        for child in children
        if not is_unlabelled_name(child.name) and not (_is_auxiliary(child) and child.image_count < min_count)
    ]
    names = {child.name.casefold() for child in children}
    if len(split_directories) == 1 and ("train" in names or {"valid", "invalid"} <= names):
        split_directories = []  # the vehicle, or the adjective
    stems = Counter(tuple(word for word in split_words(d.name) if find_split(word) is None) for d in children)
    suspects = [
        child
        for child in children
        if child in split_directories
        or _is_auxiliary(child)
        or is_container_name(child.name)
        or _has_split_counterpart(child, stems)
    ]
    if suspects:
        raise AmbiguousSourceError(
            f"In {parent.path}, these directories may not be classes: {_format_names(suspects)}. Leave them out with "
            "data.exclude, give a table of labels, or set data.class_level=1 to read every directory there as a class "
            "(2 for the directories inside them)."
        )
    _check_class_level(parent, children)
    return children


def _has_split_counterpart(directory: Directory, stem_counts: Counter[tuple[str, ...]]) -> bool:
    """Whether `directory` is like `cat_test` beside `cat_train` or `cat`."""
    stem = tuple(word for word in split_words(directory.name) if find_split(word) is None)
    return find_split(directory.name) is not None and stem_counts[stem] > 1


def _check_class_level(parent: Directory, children: list[Directory]) -> None:
    """Raise if the level below `children` could as well be the classes."""
    inner_names = [
        {name for name in names if find_split(name) is None and not is_container_name(name)}
        for names in (_list_class_names(child) or {inner.name for inner in child.children} for child in children)
    ]
    counts = Counter(name for names in inner_names for name in names)
    candidates = sorted(name for name, count in counts.items() if count >= max(2, len(children) / 2))
    total = sum(child.image_count for child in children)
    for child, names in zip(children, inner_names, strict=True):
        if len(names) > 1 and total - child.image_count < MAX_AUXILIARY_FRACTION * child.image_count:
            candidates = sorted(names)
    if len(candidates) > 1:
        raise AmbiguousSourceError(
            f"In {parent.path}, the classes could be {_format_names(children)} (data.class_level=1) or "
            f"{format_truncated_list(candidates)} (data.class_level=2). Set one, or give the path of one directory."
        )


def _label_directories(
    top: Directory, split: int | None, settings: DataSettings
) -> Iterator[tuple[Directory, str, int]]:
    """Yield each directory with images below `top`, its class and its split. A level may name a `split` of None."""
    class_words = set(split_words(top.name))

    def visit(directory: Directory, names: list[str], split: int | None) -> Iterator[tuple[Directory, str, int]]:
        if directory.images and len(names) >= (level := settings.class_level or 1):
            yield directory, names[level - 1], split or TRAIN
        for child in directory.children:
            name = " ".join(word for word in split_words(child.name) if word not in class_words) or child.name
            if split is None and is_plain_split_name(name):
                yield from visit(child, names, find_split(name))
            else:
                yield from visit(child, [*names, child.name], split)

    return visit(top, [top.name], split)


def _describe_unused_files(tree: DirectoryTree, used: set[Directory], class_directories: list[Directory]) -> list[str]:
    unused_images = [
        path if len(directory.images) == 1 else f"{len(directory.images):,} in {path.rpartition('/')[0] or '.'}"
        for directory in tree.directories
        if directory.images and directory not in used
        for path in [tree.get_relative_path(directory.images[0])]
    ]
    other_files = [file for top in class_directories for directory in top.walk() for file in directory.other_files]
    parents = {top.path.removesuffix(top.name) for top in class_directories}
    empty = [d.path for d in tree.directories if not d.image_count and d.path.removesuffix(d.name) in parents]
    return format_list_notes(
        {
            "Images outside the class directories of train, validation and test were left out": unused_images,
            "Files without an image extension were ignored": list(map(tree.get_relative_path, other_files)),
            "Directories without images were ignored": list(map(tree.get_relative_path, empty)),
        }
    )


def _list_class_names(directory: Directory) -> set[str]:
    return {child.name for child in directory.skip_wrappers().children}


def _is_auxiliary(directory: Directory) -> bool:
    return directory.name.casefold() in AUXILIARY_NAMES


def _format_names(directories: list[Directory]) -> str:
    return format_truncated_list([directory.name for directory in directories])


def _describe_missing_classes(directory: Directory) -> str:
    return (
        f"{directory.path} does not have images in two or more class directories. Sort the images into a directory "
        "for each class, or add a table of their file names and labels."
    )
