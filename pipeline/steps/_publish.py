"""The end of `retrain`: models, test results and verdicts."""

import shlex

import numpy as np

from pipeline.analysis.accuracy import compute_recalls
from pipeline.analysis.statistics import CONFIDENCE, compute_verdict
from pipeline.architecture import get_backbone
from pipeline.data import PreparedDataset
from pipeline.experiments.retraining import Retraining
from pipeline.export.classifier import Classifier, ModelMetadata
from pipeline.models.parameters import build_module
from pipeline.records.plans import RetrainCandidate, RetrainPlan
from pipeline.records.results import TrainedNetwork
from pipeline.records.training import TrainingState
from pipeline.runtime.console import format_count, print_status
from pipeline.steps._options import Result
from pipeline.storage.results import build_results_table, group_by_network
from pipeline.tracking.models import register_model
from pipeline.tracking.retrain_logger import log_baseline, log_network_model, log_results
from pipeline.tracking.runs import StepRun

MAX_PRINTED_RECALLS = 20
METRIC_COLUMNS = ("test_accuracy", "test_balanced_accuracy", "param_count", "macs")


def publish_results(run: StepRun, retraining: Retraining, data: PreparedDataset) -> Result:
    """Log each selected network's first seed as a model, and a verdict on the first network against each baseline."""
    plan, labels, trainings = retraining.plan, data.split("test").labels, retraining.list_started_trainings()
    table = build_results_table(trainings, labels)
    rows = table.to_pylist()
    networks, results = group_by_network(rows), []
    first_is_correct = networks[plan.candidates[0].key].predictions == labels
    for (candidate, training), row in zip(trainings, rows, strict=True):
        if candidate.seed:
            continue
        is_correct = networks[candidate.key].predictions == labels
        metrics = {name: row[name] for name in METRIC_COLUMNS} | {"test_accuracy_mean": float(is_correct.mean())}
        result: Result = _summarize_network(networks[candidate.key], data) | metrics
        if candidate.role in ("winner", "child"):
            classifier = _build_classifier(plan, candidate, training, data)
            result["model_uri"] = log_network_model(run, candidate.key, metrics, classifier, plan.onnx)
        else:
            verdict = compute_verdict(first_is_correct, is_correct, labels if data.unbalanced else None)
            result["verdict"] = verdict._asdict()
            log_baseline(run, candidate.key, metrics, verdict.outcome)
        results.append(result)
        _print_result(result, results[0]["name"], data.unbalanced)
    first = results[0]
    if plan.register_as:
        first["registered_uri"] = register_model(run.store, first["model_uri"], plan.register_as)
    log_results(run, retraining, table, first["model_uri"])
    _print_leak_warning(data)
    uri = first.get("registered_uri") or first["model_uri"]
    print_status(f"Model: {uri}\nNext: eblock predict {shlex.quote(uri)} IMAGE_OR_DIRECTORY")
    print_status(f"  or: eblock export {shlex.quote(uri)} --format {plan.settings.budget.export_format}")
    if plan.search_run_id:
        print_status(f"  or: eblock report --search {plan.search_run_id}")
    run_ids = {"run_id": run.id, "search_run_id": plan.search_run_id}
    return run_ids | first | {"networks": results, "leaked_test_count": data.leaked_test_count}


def _print_leak_warning(data: PreparedDataset) -> None:
    if data.leaked_test_count:
        print_status(
            f"Warning: {data.leaked_test_count:,} of the {data.counts['test']:,} test images also occur in the train or"
            " validation split, so these accuracies can overstate those on new images."
        )


def _summarize_network(network: TrainedNetwork, data: PreparedDataset) -> Result:
    labels = data.split("test").labels
    recalls = compute_recalls(network.predictions[0], labels, len(data.classes)).tolist()
    return {
        "name": network.name,
        "chromosome": network.chromosome,
        "test_recall": {name: recall for name, recall in zip(data.classes, recalls, strict=True) if recall >= 0},
        "test_accuracies": (network.predictions == labels).mean(1).tolist(),
    }


def _build_classifier(
    plan: RetrainPlan, candidate: RetrainCandidate, training: TrainingState, data: PreparedDataset
) -> Classifier:
    metadata = ModelMetadata(
        chromosome=candidate.chromosome,
        space=plan.settings.space.kind,
        architecture=candidate.architecture,
        classes=data.classes,
        mean=data.mean,
        std=data.std,
        preprocessing=data.preprocessing,
        backbone=plan.pretrained.sources.get(get_backbone(candidate.architecture) or ""),
    )
    module = build_module(candidate.architecture, training.tensors["weights"], training.tensors["statistics"])
    return Classifier(metadata, module)


def _print_result(result: Result, first_name: str, is_unbalanced: bool) -> None:
    line = f"{result['name']}, {format_count(result['macs'])} MACs: test accuracy {result['test_accuracy']:.2%}"
    if is_unbalanced:
        line += f" (balanced {result['test_balanced_accuracy']:.2%})"
    if len(accuracies := result["test_accuracies"]) > 1:
        line += f"; mean of {len(accuracies)} seeds {np.mean(accuracies):.2%} ± {np.std(accuracies, ddof=1):.2%}"
    print_status(f"{line}.")
    if "model_uri" in result:
        lowest = sorted(result["test_recall"].items(), key=lambda item: item[1])[:MAX_PRINTED_RECALLS]
        print_status(f"  Recall, lowest first: {', '.join(f'{name} {recall:.1%}' for name, recall in lowest)}.")
    if verdict := result.get("verdict"):
        difference, low, high = (100 * verdict[key] for key in ("difference", "low", "high"))
        print_status(
            f"  {first_name} against it: {verdict['outcome']}"
            f" ({difference:+.2f} points, {CONFIDENCE:.0%} interval {low:+.2f} to {high:+.2f})."
        )
