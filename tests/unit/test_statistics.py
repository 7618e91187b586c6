import itertools

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import balanced_accuracy_score

from pipeline.analysis.statistics import Agreement, compute_rank_agreement, compute_verdict


def train(random, ease, seeds, skill=0.0, seed_noise=0.0):
    """Whether each seed gets each image right. All networks find the same images hard."""
    return ease + skill + random.normal(0, seed_noise, (seeds, 1)) + random.normal(0, 0.3, (seeds, len(ease))) > 0


def pair(seed, images, seeds, skill=0.0, seed_noise=0.0):
    random = np.random.default_rng(seed)
    ease = random.normal(1.2, 1, images)
    return train(random, ease, seeds[0], skill, seed_noise), train(random, ease, seeds[1], 0, seed_noise)


def test_a_clear_gain_is_better_and_its_mirror_is_worse():
    ours, theirs = pair(0, 5000, (3, 4), skill=0.2)
    found = compute_verdict(ours, theirs)
    assert (found.outcome, found.seeds) == ("better", 3)
    assert 0 < found.low < found.difference < found.high
    assert found.difference == pytest.approx(ours.mean() - theirs.mean())
    assert compute_verdict(theirs, ours).outcome == "worse"
    assert compute_verdict(ours, theirs) == found
    assert {type(number) for number in found[1:4]} == {float}


def test_equivalence_takes_enough_images():
    assert compute_verdict(*pair(0, 50_000, (5, 5))).outcome == "equivalent"
    flawless = np.ones((5, 100), bool)
    assert compute_verdict(flawless, flawless).outcome == "too little evidence"


@pytest.mark.parametrize("seeds", [(1, 1), (1, 5), (5, 1)])
def test_one_seed_on_a_side_is_never_enough(seeds):
    assert compute_verdict(*pair(0, 5000, seeds, skill=1)).outcome == "too little evidence"


@pytest.mark.parametrize("seeds", [(2, 2), (3, 3), (2, 6)])
@pytest.mark.parametrize("seed_noise", [0, 0.2])
def test_equal_networks_are_rarely_told_apart(seeds, seed_noise):
    outcomes = [compute_verdict(*pair(seed, 600, seeds, seed_noise=seed_noise)).outcome for seed in range(200)]
    assert sum(outcome in ("better", "worse") for outcome in outcomes) <= stats.binom.ppf(0.95, 200, 0.05)


def test_a_gain_of_two_points_is_usually_found_with_three_seeds():
    outcomes = [compute_verdict(*pair(seed, 10_000, (3, 3), skill=0.11, seed_noise=0.01)).outcome for seed in range(30)]
    assert outcomes.count("better") >= 27


def test_without_seed_noise_the_interval_is_the_plain_paired_bootstraps():
    ours, theirs = pair(0, 2000, (1, 1), skill=0.1)
    plain = stats.bootstrap([ours[0] * 1.0 - theirs[0]], np.mean, n_resamples=2000, method="percentile", rng=0)
    found = compute_verdict(ours.repeat(2, axis=0), theirs.repeat(2, axis=0))
    assert (found.low, found.high) == pytest.approx(tuple(plain.confidence_interval), abs=0.0015)


def test_given_labels_naming_the_largest_class_loses():
    labels = np.repeat([2, 7], [950, 50])
    guesses = np.where(np.random.default_rng(0).random((3, 1000)) < 0.8, labels, 9 - labels)
    lazy = np.tile(labels == 2, (3, 1))
    assert compute_verdict(lazy, guesses == labels).outcome == "better"
    found = compute_verdict(lazy, guesses == labels, labels)
    assert found.outcome == "worse"
    assert found.difference == pytest.approx(0.5 - np.mean([balanced_accuracy_score(labels, row) for row in guesses]))


def test_tau_counts_the_pairs_in_the_same_order():
    random = np.random.default_rng(0)
    a = random.normal(size=16)
    b = a + random.normal(size=16)
    signs = [np.sign((a[i] - a[j]) * (b[i] - b[j])) for i, j in itertools.combinations(range(16), 2)]
    found = compute_rank_agreement(a, b)
    assert found.tau == pytest.approx(np.mean(signs))
    assert -1 <= found.low < found.tau < found.high <= 1
    assert compute_rank_agreement([*a, None], [*b, 1]) == found


@pytest.mark.parametrize(("a", "b"), [([], []), ([1], [2]), ([1, 2, 3, 4], [5, 5, 5, 5])])
def test_tau_is_undefined_without_an_order(a, b):
    assert compute_rank_agreement(a, b) == Agreement(None, None, None)
