"""The surrogate of fitness: a Gaussian process on ranks, with a random intercept for each bank version.

Ranking within a version removes the offset and scale of its scores. The intercepts leave versions unordered, so only
children that were scored on several versions, and the kernel, relate one version to another.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy import linalg, optimize, special

from pipeline.evolution.base import SearchSpaceView, StoredObservation
from pipeline.evolution.embedding import Embedding, Encoding
from pipeline.spaces import Chromosome

INTERCEPT_VARIANCE = 10.0  # far above the variance of the normal scores
# Medians of the log-normal priors. The child variance is shared by all scores of one child, and by no other child.
SIGNAL_VARIANCE, NOISE_VARIANCE, CHILD_VARIANCE = 2.0, 0.05, 0.1
ENCODING_WEIGHTS = {Encoding.ONE_HOT: 0.3, Encoding.ORDINAL: 0.1, Encoding.HISTOGRAM: 0.3, Encoding.COST_FEATURE: 0.3}
LOG_RELEVANCE_STD = 0.7  # of each input variable's prior; the other priors have 1
MAX_FIT_ITERATIONS = 5  # more take longer and do not lower the regret
DECISION_DECIMALS = 6  # values are rounded before they are compared, so that rounding error cannot break a tie


def _compute_normal_scores(observations: Sequence[StoredObservation], versions: np.ndarray) -> np.ndarray:
    """Return the normal quantile of each value's rank within its bank version. Failures rank last."""
    values = np.array([-np.inf if item.value is None else item.value for item in observations])
    scores = np.empty(len(observations))
    for version in np.unique(versions):
        mask = versions == version
        _, inverse, counts = np.unique(values[mask], return_inverse=True, return_counts=True)
        ranks = (counts.cumsum() - (counts - 1) / 2)[inverse]  # ties share their mean; scipy.stats is slow to import
        scores[mask] = special.ndtri(ranks / (mask.sum() + 1))
    return scores


class GaussianProcessSurrogate:
    def __init__(self, space: SearchSpaceView, observations: Sequence[StoredObservation]) -> None:
        self.compute_features = cache(space.compute_features)
        chromosomes = [item.chromosome for item in observations]
        features = self.stack_features(chromosomes)
        self.embedding = Embedding(space.genes, features)
        self.unscaled_points = self.embedding(chromosomes, features)
        self.births, versions = np.array([(item.birth, item.bank_version) for item in observations]).T
        self.same_child, self.same_version = self.births[:, None] == self.births, versions[:, None] == versions
        self.targets = _compute_normal_scores(observations, versions)
        initial = np.zeros(3 + len(Encoding) + self.embedding.column_variables.max(initial=-1) + 1)
        bounds, options = optimize.Bounds(-4, 4), {"maxiter": MAX_FIT_ITERATIONS}
        result = optimize.minimize(
            self.compute_negative_log_posterior, initial, jac=True, bounds=bounds, options=options
        )
        self._set_hyperparameters(result.x.round(3))

    def stack_features(self, chromosomes: Sequence[Chromosome]) -> np.ndarray:
        return np.array([self.compute_features(chromosome) for chromosome in chromosomes], float)

    def compute_kernel(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the squared-exponential kernel between the rows of `left` and `right`."""
        exponent = 2 * left @ right.T - (left**2).sum(axis=1)[:, None] - (right**2).sum(axis=1)
        return self.signal_variance * np.exp(exponent)

    def _set_hyperparameters(self, z_scores: np.ndarray) -> None:
        """Condition on the targets. `z_scores` holds each log hyperparameter, standardized by its prior."""
        variances, encodings, variables = np.split(z_scores, [3, 3 + len(Encoding)])
        medians = [SIGNAL_VARIANCE, NOISE_VARIANCE, CHILD_VARIANCE]
        self.signal_variance, self.noise_variance, self.child_variance = np.exp(variances) * medians
        encoding_weights = np.exp(encodings) * [ENCODING_WEIGHTS[encoding] for encoding in Encoding]
        relevance = np.exp(LOG_RELEVANCE_STD * variables)[self.embedding.column_variables]
        self.inverse_length_scales = np.sqrt(encoding_weights[self.embedding.column_encodings] * relevance)
        self.points = self.unscaled_points * self.inverse_length_scales
        self.kernel_matrix = self.compute_kernel(self.points, self.points)
        random_effects = INTERCEPT_VARIANCE * self.same_version + self.child_variance * self.same_child
        residual_covariance = random_effects + self.noise_variance * np.eye(len(self.targets))
        self.cholesky_factor = linalg.cholesky(self.kernel_matrix + residual_covariance, lower=True)
        self.weights = linalg.cho_solve((self.cholesky_factor, True), self.targets)

    def compute_negative_log_posterior(self, z_scores: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the negative log posterior of the hyperparameters `z_scores`, and its gradient."""
        self._set_hyperparameters(z_scores)
        value = (self.targets @ self.weights + z_scores @ z_scores) / 2 + np.log(self.cholesky_factor.diagonal()).sum()
        inverse = linalg.cho_solve((self.cholesky_factor, True), np.eye(len(self.targets)))
        covariance_gradient = (inverse - np.outer(self.weights, self.weights)) / 2
        log_kernel_gradient = covariance_gradient * self.kernel_matrix
        cross_terms = (self.points * (log_kernel_gradient @ self.points)).sum(axis=0)
        column_gradient = 2 * (cross_terms - log_kernel_gradient.sum(axis=0) @ self.points**2)
        noise_gradient = self.noise_variance * covariance_gradient.trace()
        child_gradient = self.child_variance * covariance_gradient[self.same_child].sum()
        gradients = [
            np.array([log_kernel_gradient.sum(), noise_gradient, child_gradient]),
            np.bincount(self.embedding.column_encodings, column_gradient, len(Encoding)),
            LOG_RELEVANCE_STD * np.bincount(self.embedding.column_variables, column_gradient),
        ]
        return value, np.concatenate(gradients) + z_scores

    def compute_posterior_means(self) -> dict[int, float]:
        """Return the posterior mean of each evaluated child, by birth index."""
        means = (self.kernel_matrix + self.child_variance * self.same_child) @ self.weights
        return dict(zip(self.births.tolist(), means.round(DECISION_DECIMALS).tolist(), strict=True))

    def predict_gains(self, mutants: Sequence[Chromosome], incumbent: Chromosome) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and covariance of the differences between `mutants` and `incumbent`."""
        chromosomes = [incumbent, *mutants]
        points = self.embedding(chromosomes, self.stack_features(chromosomes)) * self.inverse_length_scales
        cross_kernel = self.compute_kernel(self.points, points)
        whitened = linalg.solve_triangular(self.cholesky_factor, cross_kernel, lower=True)
        mean, joint = self.weights @ cross_kernel, self.compute_kernel(points, points) - whitened.T @ whitened
        return mean[1:] - mean[0], joint[1:, 1:] - joint[:1, 1:] - joint[1:, :1] + joint[0, 0]
