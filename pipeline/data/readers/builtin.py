"""Reads the built-in data sets."""

import sys
from contextlib import redirect_stdout
from http.client import HTTPException
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.cache import create_lock
from pipeline.data.source import TEST, TRAIN, Source
from pipeline.errors import InputError, is_disk_full
from pipeline.runtime.cache import get_cache_directory

_TORCHVISION = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "svhn": "SVHN",
}
BUILTIN_DATASETS = ("digits", *_TORCHVISION)
MIRRORED = ("cifar10", "cifar100", "fashion-mnist")
DIGITS = tuple("0123456789")


def read_builtin_dataset(name: str) -> Source:
    if name == "digits":
        return _read_digits()
    train, test = _load_torchvision_splits(name)
    images = [np.asarray(part.data) for part in (train, test)]
    images = [part.transpose(0, 2, 3, 1) if name == "svhn" else part.reshape(*part.shape[:3], -1) for part in images]
    labels = [np.asarray(part.labels if name == "svhn" else part.targets, np.int64) for part in (train, test)]
    train_count = len(labels[0])
    return Source(
        classes=list(DIGITS if name in ("mnist", "svhn") else train.classes),
        labels=np.concatenate(labels),
        splits=np.repeat(np.array([TRAIN, TEST], np.int8), [len(part) for part in labels]),
        iterate_images=lambda: chain(*images),
        get_name=lambda index: f"train[{index}]" if index < train_count else f"test[{index - train_count}]",
        label_origin="the published data set",
        split_origin="the published data set",
        mirror=name in MIRRORED,
    )


def _read_digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)[..., None]
    labels, splits = digits.target.astype(np.int64), np.zeros(len(images), np.int8)
    origin = "the published data set"
    return Source(list(DIGITS), labels, splits, lambda: iter(images), "images[{}]".format, origin, mirror=False)


def _load_torchvision_splits(name: str) -> list[Any]:
    """Return the training and test sets. torchvision checks CIFAR's MD5 sums before it unpickles the files."""
    from torchvision import datasets

    dataset_class, root = getattr(datasets, _TORCHVISION[name]), get_cache_directory()
    parts: list[dict[str, Any]] = [{"train": True}, {"train": False}]
    if name == "svhn":
        parts = [{"split": "train"}, {"split": "test"}]
    try:
        with create_lock(f"download-{name}"), redirect_stdout(sys.stderr):
            return [dataset_class(root, download=True, **part) for part in parts]
    except (OSError, RuntimeError, HTTPException, EOFError, AssertionError) as error:
        if is_disk_full(error):
            raise
        directory, urls = _get_manual_download(name, dataset_class, root)
        raise InputError(
            f"{name} could not be downloaded or read ({' '.join(str(error).split())}). Download these manually, "
            f"put them in {directory}, replacing any that are there, and run again:\n  " + "\n  ".join(urls)
        ) from error


def _get_manual_download(name: str, dataset_class: Any, root: Path) -> tuple[Path, list[str]]:
    if name == "svhn":
        return root, [dataset_class.split_list[split][0] for split in ("train", "test")]
    if name.startswith("cifar"):
        return root, [dataset_class.url]
    return root / dataset_class.__name__ / "raw", [
        dataset_class.mirrors[0] + file for file, _ in dataset_class.resources
    ]
