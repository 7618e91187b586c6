"""The size limit of a search space, checked by arithmetic before any weights are allocated."""

import math

from pipeline.architecture import lower_architecture
from pipeline.architecture.dense_lowering import MAX_STEM_OUTPUT_SIDE
from pipeline.errors import InputError
from pipeline.settings import Budget, SettingsOverrides
from pipeline.settings.limits import MAX_PARAM_COUNT
from pipeline.spaces import make_space
from pipeline.spaces.base import Space, find_size_violation


def count_max_bank_params(space: Space) -> int:
    """Count the parameters of a bank that covers every network of `space`."""
    proxies = map(space.make_proxy, space.list_largest_architectures())
    return sum({unit.name: unit.param_count for proxy in proxies for unit in lower_architecture(proxy)}.values())


def check_space_size(space: Space, budget: Budget) -> None:
    """Raise `InputError` if the bank of `space`, or a network that `budget` allows, can exceed the size limits."""
    advice = f"Lower space.depth ({space.depth}), space.blocks ({space.settings.blocks}) or space.growth"
    if (param_count := count_max_bank_params(space)) > MAX_PARAM_COUNT:
        raise InputError(
            f"The bank of this space can reach {param_count:,} parameters, and the limit is {MAX_PARAM_COUNT:,}."
            f" {advice}."
        )
    # A weight is applied at most once for each pixel of the stem's output.
    max_macs = min(budget.macs or math.inf, (budget.params or math.inf) * MAX_STEM_OUTPUT_SIDE**2)
    for architecture in space.list_largest_architectures():
        if violation := find_size_violation(architecture, budget.params or math.inf, max_macs):
            raise InputError(f"The largest network of this space has {violation}. {advice}, or lower budget.macs.")


def check_explicit_space_size(overrides: SettingsOverrides) -> None:
    """Check a bank whose depth and growths the user set, before the data is read. The data barely affects its size."""
    if overrides.explicit_values.get("space.depth") and overrides.explicit_values.get("space.growth"):
        space = make_space(overrides.resolve_settings("cpu"), (32, 32, 1), 2)
        if count_max_bank_params(space) > MAX_PARAM_COUNT:
            check_space_size(space, Budget())
