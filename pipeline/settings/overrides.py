"""The precedence of settings: `--set`, the params file, the named profile, then the resumed run or the defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from pipeline.errors import InputError
from pipeline.settings.files import (
    KEYS,
    PROFILES,
    Values,
    flatten_settings,
    format_value,
    read_assignments,
    read_params_file,
    read_profile,
)
from pipeline.settings.limits import SETTING_LIMITS, check_setting_limits
from pipeline.settings.schema import OPTIMIZER_KEYS, Settings
from pipeline.settings.space import MOBILE_KEYS

# Setting one key of a group clears the values that a lower layer gave to the others.
_ALTERNATIVE_KEYS = [
    ("budget.params", "budget.macs", "budget.latency_ms", "budget.flash", "budget.ram"),
    *((f"{section}.epochs", f"{section}.steps") for section in ("search", "finalists", "retrain", "audit")),
]


def validate_settings(values: Values) -> Settings:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        settings = Settings.model_validate(nested)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"][:2]))
            reason = problem["msg"].removeprefix("Value error, ")
            if key in values:
                reason += f", but got {format_value(values[key])}"
            problems.setdefault(key, reason if reason.startswith(f"{key}.") else f"{key}: {reason}")
        raise InputError(f"Bad settings: {'; '.join(problems.values())}.") from None
    for key, validated in flatten_settings(settings).items():
        value = values.get(key)
        # Pydantic would read `on` and `yes` as the number 1.
        if validated is not True and any(item is True for item in (value if isinstance(value, list) else [value])):
            raise InputError(f"Bad settings: {key} takes a number, not true, yes or on.")
    return settings


def _apply_changes(values: Values, changes: Values) -> Values:
    values = dict(values)
    if changes.get("space.kind", values["space.kind"]) != values["space.kind"]:
        # The gene choices and the budget of one kind of space do not apply to another.
        genes = ("growth", "ratios", "operations", "kernels", "compressions", "strides", "backbones", "resolutions")
        values |= dict.fromkeys([*_ALTERNATIVE_KEYS[0], *(f"space.{gene}" for gene in genes)])
    for section in ("search", "retrain"):
        key = f"{section}.optimizer"
        if changes.get(key, values[key]) != values[key]:
            values |= dict.fromkeys(f"{section}.{name}" for name in OPTIMIZER_KEYS)
    for group in _ALTERNATIVE_KEYS:
        if any(changes.get(key) is not None for key in group):
            values |= dict.fromkeys(group)
    if changes.get("retrain.epochs") or changes.get("retrain.steps"):
        values |= dict.fromkeys(["retrain.min_steps", "retrain.total_steps"])
    if changes.get("retrain.seeds") not in (None, 1):  # so that a later step does not drop them
        values["retrain.total_steps"] = None
    return values | changes


def change_settings(settings: Settings, changes: Values) -> Settings:
    return validate_settings(_apply_changes(flatten_settings(settings), changes))


def _choose_variant(profile: str, is_dense: bool, has_backbones: bool) -> str:
    """`cpu` and `gpu` fine-tune. Their variants have the evaluator and recipes for training from scratch."""
    variant = f"{profile}-elastic" if is_dense else profile if has_backbones else f"{profile}-scratch"
    return variant if variant in PROFILES else profile


@dataclass(frozen=True)
class SettingsOverrides:
    """The user's profile name, params file values and `--set` values."""

    profile: str | None = None
    file: Values = field(default_factory=dict)
    options: Values = field(default_factory=dict)
    has_backbones: bool = True  # False once it is known that no pretrained weights will be used

    def __post_init__(self) -> None:
        limited = {key: value for key, value in self.explicit_values.items() if key in SETTING_LIMITS}
        check_setting_limits(flatten_settings(change_settings(Settings(), limited)))

    @classmethod
    def read(
        cls, params: str | Path | None = None, set: str | Mapping[str, Any] | None = None, seed: int | None = None
    ) -> Self:
        if isinstance(set, Mapping):
            set = " ".join(f"{key}={list(value) if isinstance(value, tuple) else value}" for key, value in set.items())
        options = read_assignments(set or "") | ({} if seed is None else {"seed": seed})
        if params and str(params) not in PROFILES and (path := Path(params).expanduser()).is_file():
            file = read_params_file(path)
            base = file.pop("base", None)
            return cls(str(base) if base else None, file, options)
        return cls(str(params) if params else None, {}, options)

    @property
    def explicit_values(self) -> Values:
        """The values of the params file and of `--set`."""
        return self.file | self.options

    @property
    def values_with_profile(self) -> Values:
        """`explicit_values`, over those of the named profile."""
        return self._read_named_profile() | self.explicit_values

    def _read_named_profile(self) -> Values:
        return read_profile(self.choose_profile(self.profile)) if self.profile else {}

    def choose_profile(self, default_profile: str) -> str:
        """Return the variant of the named or default profile that suits the space that the user's values imply."""
        profile, values = self.profile or default_profile, self.explicit_values
        has_dense_key = any(key.removeprefix("space.") not in MOBILE_KEYS for key in values if key.startswith("space."))
        is_dense = values["space.kind"] != "mobile" if "space.kind" in values else has_dense_key
        return _choose_variant(profile, is_dense, self.has_backbones and values.get("space.pretrained") != "none")

    def resolve_settings(self, default_profile: str) -> Settings:
        """Return the settings of a new run. `default_profile` applies if the user named none."""
        values = _apply_changes(flatten_settings(Settings()), read_profile(self.choose_profile(default_profile)))
        return validate_settings(_apply_changes(_apply_changes(values, self.file), self.options))

    def resolve_for_resume(self, stored: Settings, fixed: tuple[str, ...], lenient: bool = False) -> Settings:
        """Return the settings that continue a run. Keys with a prefix in `fixed` must keep their `stored` values.

        If `lenient`, a profile's or file's values for those keys are ignored, and its other values apply.
        """
        stored_values = values = flatten_settings(stored)
        is_dense, has_backbones = stored.space.kind != "mobile", bool(stored.space.backbones)
        profile = read_profile(_choose_variant(self.profile, is_dense, has_backbones)) if self.profile else {}
        for layer in (profile, self.file):
            values = _apply_changes(
                values, {key: layer[key] for key in layer if not (lenient and key.startswith(fixed))}
            )
        values = _apply_changes(values, self.options)
        if values["space.kind"] == stored_values["space.kind"]:  # otherwise the loop reports `space.kind`
            values = flatten_settings(validate_settings(values))
        for key in KEYS:
            if key.startswith(fixed) and values[key] != stored_values[key]:
                raise InputError(
                    f"{key} is {stored_values[key]} in the run being continued, and cannot become {values[key]}."
                    " Begin a new run to change it. A new search can keep the weights, with --warm-start."
                )
        return validate_settings(values)
