"""The shell commands that the page prints. Each is complete and quoted for a POSIX shell."""

import shlex

from pipeline.report.artifacts import EXAMPLE_FILE, find_example_file
from pipeline.report.recipes import RECIPE_KEYS, find_changes, format_assignments, resolve_lengths
from pipeline.report.records import ReportLocation, SearchRecord
from pipeline.report.results import RetrainingResult
from pipeline.settings import change_settings

REPEATED_KEYS = (*RECIPE_KEYS, "seed", "retrain.seeds")


class Commands:
    def __init__(
        self, search: SearchRecord, lead: RetrainingResult | None, location: ReportLocation, prefix: str
    ) -> None:
        """`prefix` is that of the names of this search's artifacts."""
        self.search, self.lead, self.location, self.prefix = search, lead, location, prefix

    def format_store_export(self) -> str | None:
        uri = self.location.tracking_uri
        return uri and f"export MLFLOW_TRACKING_URI={shlex.quote(uri)}"

    def format_resume(self) -> str:
        return shlex.join(["eblock", "search", "--resume", self.search.run_id])

    def format_predict(self, model_uri: str) -> str:
        if path := find_example_file(self.search):
            return shlex.join(["eblock", "predict", model_uri, str(path)])
        predict = shlex.join(["eblock", "predict", model_uri, self.prefix + EXAMPLE_FILE])
        return f"{self.format_artifact_download(EXAMPLE_FILE)} &&\n{predict}"

    def format_model_export(self, model_uri: str) -> str:
        return shlex.join(["eblock", "export", model_uri, "--format", self.search.state.settings.budget.export_format])

    def format_model_download(self, model_uri: str) -> str:
        return _format_download(model_uri, f"model-{model_uri[-8:]}")

    def format_artifact_download(self, name: str) -> str:
        return _format_download(f"runs:/{self.location.run_id}/{self.prefix}{name}", ".")

    def format_retrain(self, *options: str, **retrain_values: object) -> str:
        """Repeat the lead's recipe and seeds, if there is a lead, with `retrain_values` for keys of `retrain`."""
        values = {}
        if self.lead:
            base, target = resolve_lengths(self.search.state.settings, self.search.data), self.lead.settings
            values = find_changes(base, target, REPEATED_KEYS)
            values |= find_changes(change_settings(base, values), target, REPEATED_KEYS)  # one key may reset another
        values |= {f"retrain.{key}": value for key, value in retrain_values.items() if value}
        set_option = ["--set", format_assignments(values)] if values else []
        return shlex.join(["eblock", "retrain", "--search", self.search.run_id, *options, *set_option])


def _format_download(uri: str, directory: str) -> str:
    return shlex.join(["mlflow", "artifacts", "download", "-u", uri, "-d", directory])
