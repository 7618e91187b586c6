"""Inference of the search space from a chromosome that is given without a search."""

import re
from dataclasses import replace

from pipeline.errors import InputError
from pipeline.settings import Settings, SettingsOverrides, change_settings
from pipeline.settings.space import MAX_DEPTH
from pipeline.spaces import Space, make_space
from pipeline.spaces.base import PAPER_OPERATIONS
from pipeline.spaces.densenet import GROWTH_STEPS
from pipeline.spaces.elastic import RATIOS


def _infer_space_kind(text: str, image: tuple[int, int, int], classes: int) -> str:
    if re.match(r"\s*(scratch|mobilenet)", text):
        return "mobile"
    if re.fullmatch(r"[01]{8}[01\s]*", text.strip()):
        return "wired"
    elastic, ops = (
        make_space(change_settings(Settings(), {"space.kind": kind}), image, classes) for kind in ("elastic", "ops")
    )
    genes = elastic.split_genes(text)
    reasons = elastic.find_infeasibility(genes), ops.find_infeasibility(genes)
    if all(reasons):
        raise InputError(f"The chromosome is infeasible. As elastic, {reasons[0]}. As ops, {reasons[1]}.")
    if any(reasons):
        return "ops" if reasons[0] else "elastic"
    length = len(genes) // elastic.settings.blocks
    if not (set(genes[::length]) <= set(GROWTH_STEPS) and set(genes[1::length]) <= set(RATIOS)):
        return "ops"
    if not set(genes) <= set(PAPER_OPERATIONS):
        return "elastic"
    raise InputError(
        f"The chromosome {elastic.format_chromosome(genes)} is valid in two spaces."
        " Add --set space.kind=elastic or --set space.kind=ops."
    )


def infer_overrides(
    text: str, overrides: SettingsOverrides, image: tuple[int, int, int], classes: int
) -> SettingsOverrides:
    """Add the kind of space of the chromosome `text`, unless the user named one that can hold it."""
    overrides = replace(overrides, has_backbones=not text.lstrip().startswith("scratch"))
    is_mobile_profile = overrides.values_with_profile.get("space.kind", "mobile") == "mobile"
    if "space.kind" in overrides.explicit_values or not is_mobile_profile:
        return overrides
    return replace(overrides, options=overrides.options | {"space.kind": _infer_space_kind(text, image, classes)})


def infer_space_settings(text: str, settings: Settings, image: tuple[int, int, int], classes: int) -> Settings:
    """Return the settings with the depth of the chromosome `text`, unless they have a depth."""

    def make_changed_space(changes: dict[str, object]) -> Space:
        return make_space(change_settings(settings, changes), image, classes)

    if settings.space.depth or settings.space.interfaces or settings.space.kind == "mobile":
        return settings
    length = len(make_changed_space({}).split_genes(text))
    depths = (
        depth for depth in range(1, MAX_DEPTH + 1) if len(make_changed_space({"space.depth": depth}).genes) == length
    )
    return change_settings(settings, {"space.depth": next(depths, None)})
