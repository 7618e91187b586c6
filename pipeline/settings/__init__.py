"""Validated, frozen settings from a profile and overrides."""

from pipeline.settings.overrides import SettingsOverrides, change_settings
from pipeline.settings.schema import (
    COST_COLUMNS,
    Budget,
    DataSettings,
    Length,
    Objective,
    Recipe,
    SearchSettings,
    Settings,
)
from pipeline.settings.space import SpaceSettings

__all__ = [
    "COST_COLUMNS",
    "Budget",
    "DataSettings",
    "Length",
    "Objective",
    "Recipe",
    "SearchSettings",
    "Settings",
    "SettingsOverrides",
    "SpaceSettings",
    "change_settings",
]
