"""The embedding of chromosomes as the input vectors of the surrogate's kernel."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from pipeline.spaces import Chromosome, Gene, find_mutable_indices

MIN_FEATURE_STD = 0.02  # keeps a nearly constant feature from being scaled to unit variance


class Encoding(IntEnum):
    """The column groups of the embedding. The surrogate fits a weight for each."""

    ONE_HOT = 0  # each gene's choice
    ORDINAL = 1  # the rank of each gene's choice, so that growth 24 is near 32
    HISTOGRAM = 2  # the number of genes with each choice, regardless of their indices
    COST_FEATURE = 3  # `SearchSpaceView.compute_features`


class Embedding:
    def __init__(self, genes: Sequence[Gene], features: np.ndarray) -> None:
        """`features` has a row for each evaluated child, and sets the standardization of the cost features."""
        mutable = {index: sorted(genes[index].choices) for index in find_mutable_indices(genes)}
        one_hot_columns = [(index, choice) for index, choices in mutable.items() for choice in choices]
        self.gene_indices, self.choices = np.array(one_hot_columns, int).reshape(-1, 2).T
        ordinal_indices = [index for index, choices in mutable.items() if len(choices) > 2]
        ranks = np.array(
            [mutable[index].index(choice) / (len(mutable[index]) - 1) for index, choice in one_hot_columns]
        )
        ordinal = 2 * ranks[:, None] * (self.gene_indices[:, None] == ordinal_indices)
        bin_keys = [(genes[index].choices, choice) for index, choice in one_hot_columns]
        bins = {key: index for index, key in enumerate(dict.fromkeys(bin_keys))}
        self.projection = np.hstack([ordinal, np.eye(len(bins))[[bins[key] for key in bin_keys]]])
        # Each encoding is scaled so that unrelated chromosomes are at a distance of about 1 in it.
        feature_count = features.shape[1]
        self.gene_scale = np.sqrt(2 * max(1, len(mutable)))
        self.feature_mean = features.mean(axis=0)
        self.feature_scale = (features.std(axis=0) + MIN_FEATURE_STD) * np.sqrt(2 * feature_count)
        # Each column has one encoding and one input variable: a gene, a histogram bin or a cost feature.
        column_counts = [len(one_hot_columns), len(ordinal_indices), len(bins), feature_count]
        self.column_encodings = np.repeat(list(Encoding), column_counts)
        derived_variables = len(genes) + np.arange(len(bins) + feature_count)
        self.column_variables = np.concatenate([self.gene_indices, ordinal_indices, derived_variables]).astype(int)

    def __call__(self, chromosomes: Sequence[Chromosome], features: np.ndarray) -> np.ndarray:
        one_hot = (np.array(chromosomes)[:, self.gene_indices] == self.choices) / self.gene_scale
        return np.hstack([one_hot, one_hot @ self.projection, (features - self.feature_mean) / self.feature_scale])
