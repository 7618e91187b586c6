"""The test results of a search's retrainings, and the verdicts on networks that shared a recipe."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.analysis.accuracy import compute_accuracy, compute_recalls
from pipeline.analysis.statistics import Verdict, compute_verdict
from pipeline.records.results import TrainedNetwork
from pipeline.report.history import History
from pipeline.report.recipes import count_epochs, find_changes, resolve_lengths
from pipeline.report.records import RetrainingRecord, SearchRecord

# By role, in the order of the page.
BASELINE_NAMES = {"mobilenet": "MobileNet", "densenet": "DenseNet", "random": "random chromosomes"}
# The other baselines' chromosomes do not identify their networks in the search's space.
IDENTIFIED_ROLES = ("winner", "child", "mobilenet", "founder")


class NetworkResult(NamedTuple):
    network: TrainedNetwork
    run_id: str
    initialization: str
    accuracies: list[float]  # for each seed; balanced if the data is unbalanced
    plain_accuracies: list[float]

    @property
    def mean_accuracy(self) -> float:
        return float(np.mean(self.accuracies))

    @property
    def standard_deviation(self) -> float | None:
        return float(np.std(self.accuracies, ddof=1)) if len(self.accuracies) > 1 else None


class Comparison(NamedTuple):
    other: NetworkResult
    verdict: Verdict  # of a retraining's first network against `other`


def _describe_initialization(network: TrainedNetwork, history: History) -> str:
    if network.role == "random" and history.state.settings.space.backbones:
        return "pretrained or from scratch"  # each seed has its own chromosome
    if network.role in BASELINE_NAMES:
        return "pretrained" if network.role == "mobilenet" else "from scratch"
    return "pretrained" if history.find_backbone(network.chromosome) else "from scratch"


class RetrainingResult:
    def __init__(self, record: RetrainingRecord, search: SearchRecord, history: History) -> None:
        self.record, self.data, self.labels = record, search.data, search.data.split("test").labels
        self.settings = resolve_lengths(record.settings, self.data)
        self.epoch_count = count_epochs(self.settings, self.data)
        self.rows = [self._score_network(network, history) for network in record.networks]
        self.first = self.rows[0]  # its first seed is the model
        self.is_winner = history.is_winner(self.first.network.chromosome)
        self.baselines = {row.network.role: row for row in self.rows if row.network.role in BASELINE_NAMES}

    def _score_network(self, network: TrainedNetwork, history: History) -> NetworkResult:
        if network.role not in BASELINE_NAMES:  # the logged name is that of an earlier state of the search
            network = replace(network, name=history.format_network_name(network.chromosome))
        return NetworkResult(
            network,
            self.record.run_id,
            _describe_initialization(network, history),
            [compute_accuracy(row, self.labels, self.data.unbalanced) for row in network.predictions],
            [compute_accuracy(row, self.labels) for row in network.predictions],
        )

    def shares_recipe(self, other: "RetrainingResult") -> bool:
        return self.data.digest == other.data.digest and not find_changes(self.settings, other.settings)

    def compare_with(self, other: NetworkResult) -> Comparison:
        """`other` must share this retraining's recipe."""
        ours, theirs = (row.network.predictions == self.labels for row in (self.first, other))
        return Comparison(other, compute_verdict(ours, theirs, self.labels if self.data.unbalanced else None))

    def list_recalls(self) -> list[tuple[str, float, int]]:
        """Return the name, the model's recall and the test image count of each tested class, lowest recall first."""
        recalls = compute_recalls(self.first.network.predictions[0], self.labels, len(self.data.classes)).tolist()
        rows = zip(self.data.classes, recalls, self.data.class_counts["test"], strict=True)
        return sorted((row for row in rows if row[2]), key=lambda row: row[1])

    def score_majority_class(self) -> tuple[str, float, float]:
        """Return the largest training class, and the balanced and plain accuracies of always predicting it."""
        label = int(np.argmax(self.data.class_counts["train"]))
        predictions = np.full_like(self.labels, label)
        balanced, plain = (compute_accuracy(predictions, self.labels, balanced) for balanced in (True, False))
        return self.data.classes[label], balanced, plain


class Results:
    """`lead` is the newest retraining of the winner, and `others` are the rest, newest first."""

    def __init__(self, search: SearchRecord, history: History) -> None:
        records = sorted(search.retrainings, key=lambda record: record.end_time, reverse=True)
        retrainings = [RetrainingResult(record, search, history) for record in records]
        self.lead = lead = next((retraining for retraining in retrainings if retraining.is_winner), None)
        self.others = [retraining for retraining in retrainings if retraining is not lead]
        self.comparable = [lead, *filter(lead.shares_recipe, self.others)] if lead else []
        # Without a budget, a baseline is sized for the first network of its retraining, so that must be the winner.
        baselines: dict[str, NetworkResult] = {}
        for retraining in self.comparable:
            baselines = retraining.baselines | baselines if retraining.is_winner else baselines
        self.comparisons = [lead.compare_with(baselines[role]) for role in BASELINE_NAMES if lead and role in baselines]
        searched = [row for row in lead.rows if row.network.role not in BASELINE_NAMES] if lead else []
        self.rows = searched + [comparison.other for comparison in self.comparisons]

    def compare_with_chromosome(self, chromosome: str) -> Comparison | None:
        """Compare the lead with the newest training of `chromosome` that shared its recipe."""
        for row in (row for retraining in self.comparable for row in retraining.rows):
            if row.network.chromosome == chromosome and row.network.role in IDENTIFIED_ROLES:
                return self.comparable[0].compare_with(row)
        return None
