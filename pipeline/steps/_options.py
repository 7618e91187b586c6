"""Types and checks of the options and results that several steps share."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any

from pipeline.errors import InputError

PathOrId = str | Path | None
Overrides = str | Mapping[str, Any] | None
Result = dict[str, Any]
# The command preloads these beside MLflow, so their steps reach them only through `call_function`.
LABELING_MODULE, RENDERING_MODULE = "pipeline.steps._labeling", "pipeline.report.page"


def find_local_model(model: str | Path) -> Path | None:
    """Return the path that `model` names, if it exists. The string `latest` is never a path."""
    if model == "":
        raise InputError("The model argument is empty. Give a model URI or directory, a retrain run id, or `latest`.")
    path = Path(model).expanduser()
    return path if model != "latest" and path.exists() else None


def _is_empty(value: object) -> bool:
    if isinstance(value, list | tuple):
        return not value or any(map(_is_empty, value))
    return isinstance(value, str) and not value.replace(",", "").strip()


def check_not_empty(options: Mapping[str, Any]) -> None:
    """An empty value, such as an unset shell variable, must not select the default."""
    for name, value in options.items():
        if _is_empty(value):
            label = f"The argument {name}" if name in ("model", "images") else f"--{name.replace('_', '-')}"
            raise InputError(f"{label} is empty ({value!r}). An empty value does not select the default.")


def reject_empty_options[**P, T](step: Callable[P, T]) -> Callable[P, T]:
    @wraps(step)
    def call_step(*args: P.args, **kwargs: P.kwargs) -> T:
        check_not_empty(inspect.signature(step).bind(*args, **kwargs).arguments)
        return step(*args, **kwargs)

    return call_step
