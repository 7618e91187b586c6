"""Whether mirroring keeps the labels: a classifier that never saw a mirrored image must still recognise one.

The classifier is kernel ridge regression on pooled responses to random patches (Coates et al., 2011). The features of a
pretrained network would not serve, because its training made them nearly invariant to mirroring.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MAX_IMAGE_COUNT, MIN_IMAGE_COUNT, BLOCK_IMAGE_COUNT = 1000, 40, 50
MIN_CLASS_IMAGE_COUNT = 30  # in the sample, if the class has them and `MAX_IMAGE_COUNT` allows
MAX_SIDE, PATCH_SIDE, FILTER_COUNT = 32, 4, 32
GRID_SIDES = (1, 2, 4)  # of the spatial pyramid
RIDGE_PENALTY = 0.3  # times the kernel's mean diagonal
SIGNIFICANCE_LEVEL, MIN_TESTED_COUNT = 0.002, 10
MAX_LOSS, MAX_CLASS_LOSS = 1 / 3, 2 / 3  # of the score on the originals


class MirrorDecision(NamedTuple):
    is_allowed: bool
    note: str | None  # None if there were too few images for the test


def _make_pooling_matrix(length: int, count: int) -> np.ndarray:
    """Return `count` x `length` weights that average equal intervals. They commute with a reversal."""
    edges, starts = np.linspace(0, length, count + 1)[:, None], np.arange(length)
    overlaps = (np.minimum(edges[1:], starts + 1) - np.maximum(edges[:-1], starts)).clip(0)
    return (overlaps * count / length).astype(np.float32)


def _pool_images(images: np.ndarray, height: int, width: int) -> np.ndarray:
    """Average N x H x W x C `images` to `height` x `width`."""
    count, old_height, old_width, channel_count = images.shape
    rows = _make_pooling_matrix(old_height, height) @ images.reshape(count, old_height, -1).astype(np.float32)
    return _make_pooling_matrix(old_width, width) @ rows.reshape(count, height, old_width, channel_count)


def _extract_patches(images: np.ndarray) -> np.ndarray:
    window = [min(PATCH_SIDE, side) for side in images.shape[1:3]]
    patches = sliding_window_view(images, window, axis=(1, 2)).transpose(0, 1, 2, 4, 5, 3)
    return patches.reshape(*patches.shape[:3], -1)


def _compute_features(images: np.ndarray, filters: np.ndarray) -> np.ndarray:
    blocks = []
    for start in range(0, len(images), BLOCK_IMAGE_COUNT):
        patches = _extract_patches(images[start : start + BLOCK_IMAGE_COUNT])
        responses = (patches.reshape(-1, len(filters)) @ filters).clip(0).reshape(*patches.shape[:3], -1)
        grid = np.sqrt(_pool_images(responses, max(GRID_SIDES), max(GRID_SIDES)))
        blocks.append(np.hstack([_pool_images(grid, side, side).reshape(len(grid), -1) / side for side in GRID_SIDES]))
    return np.vstack(blocks).astype(float)


def predict_held_out_images(images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the outputs, images x classes, for the originals and the mirror images, each by a fit without that image.

    The targets are centred, so a classifier without skill outputs about 0.
    """
    random = np.random.default_rng(0)
    filters = random.standard_normal((_extract_patches(images[:1]).shape[3], FILTER_COUNT), np.float32)
    original, mirrored = (_compute_features(view, filters - filters.mean(0)) for view in (images, images[:, :, ::-1]))
    original, mirrored = original - original.mean(0), mirrored - original.mean(0)
    kernel, targets = original @ original.T, (labels[:, None] == np.unique(labels)).astype(float)
    inverse = np.linalg.inv(kernel + (RIDGE_PENALTY * kernel.diagonal().mean() + 1e-9) * np.eye(len(labels)))
    coefficients = inverse @ (targets - targets.mean(0))
    residuals = coefficients / inverse.diagonal()[:, None]

    def predict_held_out(cross_kernel: np.ndarray) -> np.ndarray:
        return cross_kernel @ coefficients - (cross_kernel * inverse).sum(1, keepdims=True) * residuals

    return predict_held_out(kernel), predict_held_out(mirrored @ original.T)


def _is_significantly_positive(values: np.ndarray, test_count: int = 1) -> bool:
    """A one-sided t-test, with the Bonferroni correction for `test_count` tests."""
    from scipy.special import stdtr  # slow to import

    if len(values) < MIN_TESTED_COUNT or values.mean() <= 0:
        return False
    t_score = values.mean() / max(values.std(ddof=1), 1e-12) * np.sqrt(len(values))
    return bool(stdtr(len(values) - 1, -t_score) < SIGNIFICANCE_LEVEL / test_count)


def _find_swapped_classes(original: np.ndarray, mirrored: np.ndarray, labels: np.ndarray) -> tuple[int, int] | None:
    """Return two classes whose mirror images are each classified as the other, such as left and right arrows."""
    gains = mirrored - original  # a rare class seldom has the greatest output, but it can have the greatest gain
    targets = [int(gains[labels == label].mean(0).argmax()) for label in range(mirrored.shape[1])]
    for first, second in enumerate(targets):
        contrasts = mirrored[:, second] - mirrored[:, first]
        is_mutual = first < second and targets[second] == first
        margins = np.r_[contrasts[labels == first], -contrasts[labels == second]]
        if is_mutual and _is_significantly_positive(margins, len(targets) // 2):
            return first, second
    return None


def _find_degraded_class(original_scores: np.ndarray, mirrored_scores: np.ndarray, labels: np.ndarray) -> int | None:
    """Return a class that loses most of its score, such as a rare one that is the mirror image of a frequent one."""
    classes = np.unique(labels)
    for label in classes:
        original, mirrored = original_scores[labels == label], mirrored_scores[labels == label]
        losses = original - mirrored
        if _is_significantly_positive(losses, len(classes)) and losses.mean() > MAX_CLASS_LOSS * original.mean() > 0:
            return int(label)
    return None


def _sample_rows(labels: np.ndarray) -> np.ndarray:
    """Return sorted random indices into `labels`. Rare classes are oversampled, so that their swap is detectable."""
    rows, classes = np.random.default_rng(0).permutation(len(labels)), np.unique(labels)
    is_optional, min_count = np.ones(len(rows), bool), min(MIN_CLASS_IMAGE_COUNT, MAX_IMAGE_COUNT // len(classes))
    shuffled_labels = labels[rows]
    for label in classes:
        is_optional[np.flatnonzero(shuffled_labels == label)[:min_count]] = False
    return np.sort(rows[is_optional.argsort(stable=True)][:MAX_IMAGE_COUNT])


def decide_mirroring(
    read_images: Callable[[np.ndarray], np.ndarray], labels: np.ndarray, classes: list[str]
) -> MirrorDecision:
    """`read_images` maps indices into `labels` to uint8 images. They must not include test images."""
    rows = _sample_rows(labels)
    if len(rows) < MIN_IMAGE_COUNT:
        return MirrorDecision(False, None)
    blocks = map(read_images, np.array_split(rows, -(-len(rows) // BLOCK_IMAGE_COUNT)))
    images = np.concatenate([_pool_images(block, *np.minimum(block.shape[1:3], MAX_SIDE)) for block in blocks])
    present_labels, labels = np.unique(labels[rows], return_inverse=True)
    original, mirrored = predict_held_out_images(images, labels)
    original_scores, mirrored_scores = (outputs[np.arange(len(labels)), labels] for outputs in (original, mirrored))
    if not _is_significantly_positive(original_scores):
        reason = "its test was inconclusive"
    elif pair := _find_swapped_classes(original, mirrored, labels):
        reason = f"it swaps the classes {' and '.join(classes[present_labels[label]] for label in pair)}"
    elif mirrored_scores.mean() < (1 - MAX_LOSS) * original_scores.mean():
        reason = "mirrored images are classified much worse than the originals"
    elif (label := _find_degraded_class(original_scores, mirrored_scores, labels)) is not None:
        reason = f"mirrored images of the class {classes[present_labels[label]]} are not recognised"
    else:
        reason = "mirrored images are classified about as well as the originals"
        return MirrorDecision(True, f"Mirroring: on, as {reason}. data.mirror=false turns it off.")
    return MirrorDecision(False, f"Mirroring: off, as {reason}. data.mirror=true turns it on.")
