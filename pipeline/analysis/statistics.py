"""Paired comparisons of networks, and rank correlation."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE = 0.95
MARGIN = 0.005  # the equivalence margin of two accuracies
RESAMPLES = 4000
RANK_RESAMPLES = 1000
PRIOR_STANDARD_ERRORS = 1.5  # the lead that overturns a prior order

Outcome = Literal["better", "worse", "equivalent", "too little evidence"]


class Verdict(NamedTuple):
    outcome: Outcome
    difference: float  # our accuracy minus theirs, where 0.01 is one point
    low: float  # with one seed on a side, the interval leaves out that side's seed noise
    high: float
    seeds: int  # of the side with fewer


@dataclass(frozen=True)
class Agreement:
    """Kendall's tau and its confidence interval."""

    tau: float | None
    low: float | None
    high: float | None


def compute_image_weights(image_count: int, labels: np.ndarray | None = None) -> np.ndarray:
    """Return each image's weight in the accuracy, or with `labels` in the balanced accuracy."""
    if labels is None:
        return np.full(image_count, 1 / image_count)
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return 1 / (len(counts) * counts[classes])


def rank_with_prior(scores: np.ndarray, weights: np.ndarray) -> list[int]:
    """Return the row indices of `scores`, networks x images, best first. The rows are in order of prior preference.

    The next is the first row that trails the best by at most `PRIOR_STANDARD_ERRORS` of their paired difference.
    """
    remaining, ranking = list(range(len(scores))), []
    while remaining:
        differences = scores[max(remaining, key=lambda row: scores[row] @ weights)] - scores[remaining]
        leads = differences @ weights
        errors = np.sqrt((differences - leads[:, None]) ** 2 @ weights**2)
        ranking.append(remaining.pop(int(np.argmax(leads <= PRIOR_STANDARD_ERRORS * errors))))
    return ranking


def compute_verdict(ours: np.ndarray, theirs: np.ndarray, labels: np.ndarray | None = None) -> Verdict:
    """Compare two networks, each given as a boolean array of correct predictions, seeds x test images.

    A resample draws the test images, paired between the networks, and adds the sampling error of the seeds.
    """
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    random = np.random.default_rng(0)
    weights = compute_image_weights(ours.shape[1], labels)
    differences = ours.mean(axis=0) - theirs.mean(axis=0)
    difference = float(differences @ weights)
    errors = _sample_image_errors(differences, weights, random) + _sample_seed_errors(
        [ours @ weights, theirs @ weights], random
    )
    min_half_width = 3 * weights @ weights  # the rule of three, for a disagreement that no test image shows
    half_width = float(max(np.quantile(np.abs(errors), CONFIDENCE), min_half_width))
    low, high = round(max(-1.0, difference - half_width), 9), round(min(1.0, difference + half_width), 9)
    seeds = min(len(ours), len(theirs))
    outcome: Outcome = "too little evidence"
    if seeds > 1 and max(-low, high) <= MARGIN:
        outcome = "equivalent"
    elif seeds > 1 and (low > 0 or high < 0):
        outcome = "better" if low > 0 else "worse"
    return Verdict(outcome, difference, low, high, seeds)


def _sample_seed_errors(accuracies: list[np.ndarray], random: np.random.Generator) -> np.ndarray:
    """Sample from Student's t, because a bootstrap over a few seeds gives too narrow an interval."""
    sides = [side for side in accuracies if len(side) > 1]
    variances = np.array([side.var(ddof=1) / len(side) for side in sides])
    if not variances.any():
        return np.zeros(RESAMPLES)
    degrees_of_freedom = np.array([len(side) - 1 for side in sides])
    welch = variances.sum() ** 2 / (variances**2 / degrees_of_freedom).sum()
    # The Welch-Satterthwaite estimate is too high when the smaller sample has a low variance by chance.
    return np.sqrt(variances.sum()) * random.standard_t(min(welch, 2 * degrees_of_freedom.min()), RESAMPLES)


def _sample_image_errors(differences: np.ndarray, weights: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Bootstrap the weighted mean of `differences`. Images with equal values share one multinomial count."""
    deviations, counts = np.unique(np.round((differences - differences @ weights) * weights, 12), return_counts=True)
    return random.multinomial(len(differences), counts / len(differences), RESAMPLES) @ deviations


def compute_rank_agreement(first: ArrayLike, second: ArrayLike) -> Agreement:
    """Kendall's tau-b, with a bootstrap interval over the pairs. A pair with a missing value is left out."""
    pairs = np.array([first, second], float).T
    pairs = pairs[np.isfinite(pairs).all(axis=1)]
    tau = _compute_tau(pairs)
    if tau is None:
        return Agreement(None, None, None)
    if len(pairs) < 4:
        return Agreement(tau, None, None)
    random = np.random.default_rng(0)
    taus = [_compute_tau(random.choice(pairs, len(pairs))) for _ in range(RANK_RESAMPLES)]
    low, high = np.quantile(
        [value for value in taus if value is not None], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    )
    return Agreement(tau, float(low), float(high))


def _compute_tau(pairs: np.ndarray) -> float | None:
    if len(pairs) < 2 or not np.ptp(pairs, axis=0).all():
        return None
    from scipy.stats import kendalltau  # slow to import

    return float(kendalltau(*pairs.T).statistic)
