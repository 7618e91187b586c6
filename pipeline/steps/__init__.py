"""The Python API: one function for each command. It takes the command's options and returns what `--json` prints."""

from typing import TYPE_CHECKING, Any

from pipeline.runtime.lazy import make_lazy_getattr
from pipeline.steps._options import reject_empty_options

if TYPE_CHECKING:
    from pipeline.steps._audit import audit
    from pipeline.steps._describe import describe
    from pipeline.steps._export import export
    from pipeline.steps._predict import load_model, predict
    from pipeline.steps._prepare import prepare_data
    from pipeline.steps._report import report
    from pipeline.steps._retrain import retrain
    from pipeline.steps._run import run
    from pipeline.steps._search import search

__all__ = ["audit", "describe", "export", "load_model", "predict", "prepare_data", "report", "retrain", "run", "search"]

_MODULES = {
    "audit": "_audit",
    "describe": "_describe",
    "export": "_export",
    "load_model": "_predict",
    "predict": "_predict",
    "prepare_data": "_prepare",
    "report": "_report",
    "retrain": "_retrain",
    "run": "_run",
    "search": "_search",
}
_import_step = make_lazy_getattr(__name__, _MODULES)


def __getattr__(name: str) -> Any:
    return reject_empty_options(_import_step(name))
