"""Generates the splits that the data lacks: seeded, stratified, and with each group of duplicates in one split."""

import numpy as np

from pipeline.data.source import TEST, TRAIN, VALIDATION
from pipeline.errors import InputError
from pipeline.settings.data import DataSettings


def complete_splits(given: np.ndarray, labels: np.ndarray, groups: np.ndarray, settings: DataSettings) -> np.ndarray:
    """Return each image's split. The ids in `groups` must not depend on the order of the source."""
    # RandomState, unlike Generator, gives the same numbers in every NumPy release.
    groups = np.random.RandomState(settings.split_seed).permutation(groups.max() + 1)[groups]
    splits = given.copy()

    def fill_split(origin: int, target: int, fraction: float, strata: np.ndarray) -> None:
        if (splits == origin).any() and not (splits == target).any():
            splits[_select_holdout(splits == origin, strata, groups, fraction)] = target

    fill_split(TRAIN, TEST, settings.test_share, labels)
    if settings.validation_from == "train":
        fill_split(TRAIN, VALIDATION, settings.validation_share, labels)
    if settings.validation_from == "test" or not (given == TEST).any():
        fill_split(TEST, VALIDATION, 0.5, labels)
        fill_split(TEST, VALIDATION, 0.5, np.zeros_like(labels))  # Applies only if no class had two test images.
    if len(np.unique(splits)) < 3:
        raise InputError(
            f"{len(np.unique(groups))} distinct images in {labels.max() + 1} classes are too few to split: every class "
            "needs a training image, and validation and test need one each. Add images. Near-duplicates count as one "
            "image unless data.group_near_duplicates=false."
        )
    return splits


def _select_holdout(pool: np.ndarray, strata: np.ndarray, groups: np.ndarray, fraction: float) -> np.ndarray:
    """Return a mask of about `fraction` of each stratum in the mask `pool`: if possible one group, and never all."""
    sizes = np.bincount(groups[pool], minlength=groups.max() + 1)
    is_pinned = np.zeros(len(sizes), bool)
    is_pinned[groups[~pool]] = True  # Moving a copy of an image that is in another split would add a leak.
    order = np.argsort(strata[pool], kind="stable")
    members = np.split(groups[pool][order], np.flatnonzero(np.diff(strata[pool][order])) + 1)
    groups_by_stratum = [np.unique(stratum, return_counts=True) for stratum in members]
    for ids, _ in groups_by_stratum:
        if not is_pinned[ids].any():
            is_pinned[ids[np.argmax(sizes[ids])]] = True

    is_selected = np.zeros(len(sizes), bool)
    for ids, counts in groups_by_stratum:
        # A group with two labels may have been selected for an earlier stratum.
        remaining = max(1, int(fraction * counts.sum() + 0.5)) - counts[is_selected[ids]].sum()
        is_free = ~is_pinned[ids] & ~is_selected[ids]
        for group, count in zip(ids[is_free].tolist(), counts[is_free].tolist(), strict=True):
            if remaining <= 0:
                break
            if count <= remaining:
                is_selected[group] = True
                remaining -= count
        if is_free.any() and not is_selected[ids].any():
            is_selected[ids[is_free][np.argmin(counts[is_free])]] = True
    return pool & is_selected[groups]
