"""Logs the results of a finished retraining: models, test metrics, verdicts and `results.parquet`."""

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.experiments.retraining import Retraining
from pipeline.export.classifier import Classifier
from pipeline.records.plans import RetrainPlan
from pipeline.runtime.process import freeze_new_objects
from pipeline.storage.results import RESULTS_FILE
from pipeline.tracking import links
from pipeline.tracking.children import find_child_run
from pipeline.tracking.models import log_model
from pipeline.tracking.retrainings import FIRST_KEY, format_metric_name, format_run_name
from pipeline.tracking.runs import StepRun
from pipeline.tracking.tags import MODEL_URI
from pipeline.tracking.views import save_steps_view


def log_network_model(run: StepRun, key: str, metrics: dict[str, float], classifier: Classifier, onnx: bool) -> str:
    """Log the network `key` as a model, and return its URI."""
    if key != FIRST_KEY:
        return log_model(run, key, classifier, _prefix_metrics(key, metrics), onnx)
    with freeze_new_objects():  # the first export imports torch's compiler
        return log_model(run, "model", classifier, metrics, onnx)


def log_baseline(run: StepRun, key: str, metrics: dict[str, float], outcome: str) -> None:
    run.log_metrics(_prefix_metrics(key, metrics))
    run.set_tags({f"eblock.verdict.{key}": outcome})


def log_results(run: StepRun, retraining: Retraining, table: pa.Table, model_uri: str) -> None:
    with run.store.upload_artifact(run.id, RESULTS_FILE) as path:
        pq.write_table(table, path)
    run.log_params({"network.chromosome": retraining.plan.candidates[0].chromosome})
    accuracies = retraining.get_selection_accuracies()
    run.log_metrics({f"grid.{name.replace(',', '')}": accuracy for name, accuracy in accuracies.items()})
    run.set_tags({MODEL_URI: model_uri})
    run.set_name(f"{format_run_name(retraining.plan)}: {table['test_accuracy'][0].as_py():.2%}")
    pages = {"Model": links.build_model_link(run.store, model_uri)} | _link_with_search(run, retraining.plan)
    run.set_description(links.format_description(pages | run.source_links))
    save_steps_view(run.store)


def _link_with_search(run: StepRun, plan: RetrainPlan) -> dict[str, str]:
    """Link the search and the retrained children to `run`, and return the links to those children by name."""
    if not (plan.search_id and plan.search_run_id):
        return {}
    child_run_ids = {
        candidate.name: child_run.info.run_id
        for candidate in plan.candidates
        if candidate.role in ("winner", "child") and candidate.seed == 0
        if (child_run := find_child_run(run.store, plan.search_id, candidate.chromosome, candidate.name))
    }
    for run_id in (plan.search_run_id, *child_run_ids.values()):
        links.add_link(run.store, run_id, "Retraining", links.build_run_link(run.store, run.id))
    return {name: links.build_run_link(run.store, run_id) for name, run_id in child_run_ids.items()}


def _prefix_metrics(key: str, metrics: dict[str, float]) -> dict[str, float]:
    return {format_metric_name(key, name): value for name, value in metrics.items()}
