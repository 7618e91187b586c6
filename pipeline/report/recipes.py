"""The settings that a search or a retraining really used, with each length resolved to a number of steps."""

from typing import Any

import yaml

from pipeline.data import PreparedDataset
from pipeline.report.history import History
from pipeline.settings import Recipe, Settings, change_settings
from pipeline.settings.files import KEYS, Values, flatten_settings
from pipeline.settings.space import MOBILE_KEYS, SHARED_KEYS

# Two trainings share a recipe if they agree on these settings, after `resolve_lengths`.
RECIPE_KEYS = (
    "augment",
    "precision",
    *(key for key in KEYS if key.startswith("retrain.") and key not in ("retrain.seeds", "retrain.baselines")),
)


def resolve_lengths(settings: Settings, data: PreparedDataset) -> Settings:
    """Replace each pair of `epochs` and `steps`, of which the shorter applies, with the resulting `steps`."""
    image_count, search, retrain = data.counts["train"], settings.search, settings.retrain
    steps = {
        "search.steps": search.count_steps(image_count, search.batch_size),
        "finalists.steps": settings.finalists.count_steps(image_count, retrain.batch_size),
        "retrain.steps": retrain.count_steps(image_count, retrain.batch_size),
    }
    return change_settings(settings, steps)


def count_epochs(settings: Settings, data: PreparedDataset) -> float:
    """Return the length of a retraining with `settings`, in passes over the training images."""
    image_count, retrain = data.counts["train"], settings.retrain
    return retrain.count_steps(image_count, retrain.batch_size) / max(1, image_count // retrain.batch_size)


def find_changes(base: Settings, target: Settings, keys: tuple[str, ...] = RECIPE_KEYS) -> Values:
    """Return the values of `target` among `keys` that differ from those of `base`."""
    base_values, target_values = flatten_settings(base), flatten_settings(target)
    return {key: target_values[key] for key in keys if target_values[key] != base_values[key]}


def format_assignments(values: Values) -> str:
    """Return `values` in the syntax of `--set`."""
    return " ".join(
        f"{key}={','.join(value) if isinstance(value, list) else 'null' if value is None else str(value).lower()}"
        for key, value in values.items()
    )


def format_search_settings(history: History, data: PreparedDataset) -> str:
    """Of `retrain`, the search used only the finalists' recipe."""
    state = history.state
    exclude: dict[str, Any] = {"audit": True, "retrain": {"steps", "seeds", "baselines"}}
    if history.uses_probe:  # it trains nothing
        exclude["search"] = {*Recipe.model_fields, "warmup", "random_share"}
    values = resolve_lengths(state.settings, data).model_dump(mode="json", exclude_none=True, exclude=exclude)
    is_mobile, space = state.settings.space.kind == "mobile", values["space"]
    values["space"] = {
        key: space[key] for key in space if key in ("kind", *SHARED_KEYS) or (key in MOBILE_KEYS) == is_mobile
    }
    values["search"]["generations"] = state.generation
    if all(child.finalist_accuracy is None for child in state.history):
        del values["finalists"], values["retrain"]
    return _format_yaml(values)


def format_retrain_settings(settings: Settings, baseline_roles: list[str]) -> str:
    sections = {"seed", "augment", "precision", "kernels", "gpu_kernels", "retrain"}
    values = settings.model_dump(mode="json", exclude_none=True, include=sections)
    values["retrain"]["baselines"] = baseline_roles
    return _format_yaml(values)


def _format_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, default_flow_style=None, width=110)
