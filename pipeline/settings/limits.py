"""Upper limits of user input. They are not in the schema, so stored settings that exceed them remain readable."""

from collections.abc import Mapping
from typing import Any

from pipeline.errors import InputError

MAX_PARAM_COUNT = 500_000_000  # of a network, and of a bank
MAX_MACS = 200_000_000_000
MAX_ACTIVATION_COUNT = 500_000_000
MAX_FLOAT = 1e30  # within the range of fp32

SETTING_LIMITS: dict[str, float] = {
    "budget.params": MAX_PARAM_COUNT,
    "budget.macs": MAX_MACS,
    "budget.latency_ms": 60_000,
    **dict.fromkeys(["budget.flash", "budget.ram"], 2_000_000_000),  # a flatbuffer has int32 offsets
    **dict.fromkeys(["search.sample", "search.parents", "search.newcomers"], 10_000),
    **dict.fromkeys(["search.score_images", "search.keep_banks"], 10**9),
    **dict.fromkeys(["search.learning_rate", "search.weight_decay", "search.clip"], MAX_FLOAT),
    **dict.fromkeys(["retrain.learning_rate", "retrain.weight_decay", "retrain.clip", "checkpoint_seconds"], MAX_FLOAT),
}


def check_setting_limits(values: Mapping[str, Any]) -> None:
    """Raise `InputError` if one of the validated `values`, by dotted key, exceeds its limit."""
    for key, limit in SETTING_LIMITS.items():
        if isinstance(value := values.get(key), int | float) and value > limit:
            raise InputError(f"Bad settings: {key} exceeds the limit of {limit:,}.")
