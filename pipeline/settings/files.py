"""Parsing of profiles, params files and `--set` text into values by dotted key."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.settings.schema import Settings
from pipeline.settings.yaml_reader import MAX_SHOWN_KEY_LENGTH, MappingItems, YamlReader

Values = dict[str, Any]
MAX_TEXT_LENGTH = 100_000  # of a params file in bytes, and of `--set` in characters
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the profiles inside the package; a checkout has them beside it.
PROFILES = {path.stem: path for root in (_PACKAGE.parent, _PACKAGE) for path in sorted(root.glob("params/*.yaml"))}


def flatten_settings(settings: Settings) -> Values:
    flat: Values = {}
    for name, value in settings.model_dump(mode="json").items():
        flat |= {f"{name}.{key}": inner for key, inner in value.items()} if isinstance(value, dict) else {name: value}
    return flat


KEYS = tuple(flatten_settings(Settings()))
FILE_KEYS = (*KEYS, "base")
format_value = reprlib.Repr(maxlevel=2, maxstring=60).repr
SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}


def _format_unknown_name(name: str, category: str, names: Iterable[str]) -> str:
    name, names = name[:MAX_SHOWN_KEY_LENGTH], list(names)
    last = name.rpartition(".")[2]
    nearest = difflib.get_close_matches(name, names, 1, 0.8) or [name for name in names if name.endswith(f".{last}")]
    nearest = nearest or difflib.get_close_matches(name, names, 1, 0.3)
    return f"There is no {category} {name!r}." + (f" Did you mean {' or '.join(nearest)}?" if nearest else "")


def _collect_values(pairs: Iterable[tuple[str, Any]], source: str, keys: Iterable[str] = KEYS) -> Values:
    values: Values = {}
    for key, value in pairs:
        if key in SECTIONS:
            raise InputError(f"{source}: {key} is a section. Set one of its keys, as in {key}.NAME.")
        if key not in keys:
            raise InputError(f"{source}: {_format_unknown_name(key, 'setting', keys)}")
        if isinstance(value, MappingItems):
            raise InputError(f"{source}: {key} takes a value, not a mapping.")
        if isinstance(value, str) and value.lower() == "none":
            value = {"space.activation": "none", "space.pretrained": "none", "retrain.baselines": []}.get(key)
        if values.setdefault(key, value) != value:
            raise InputError(f"{source}: {key} is given twice, with different values.")
    return values


def _flatten_sections(items: MappingItems) -> Iterator[tuple[str, Any]]:
    for key, value in items:
        if isinstance(value, MappingItems) and key not in FILE_KEYS:
            yield from ((f"{key}.{name}", inner) for name, inner in value)
        elif value is not None or key not in SECTIONS:
            yield key, value


def read_params_file(path: Path) -> Values:
    """Return the values in `path`. The key `base` names the profile that they override."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TEXT_LENGTH + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > MAX_TEXT_LENGTH:
        raise InputError(f"{path} is too large: the limit for a params file is {MAX_TEXT_LENGTH:,} bytes.")
    content = content.replace("\N{NO-BREAK SPACE}".encode(), b" ")  # as in text copied from a web page
    root = YamlReader(str(path)).read_document(content)
    if root is not None and not isinstance(root, MappingItems):
        raise InputError(f"{path} must hold settings, as lines of `name: value`.")
    values = _collect_values(_flatten_sections(root or MappingItems()), str(path), FILE_KEYS)
    if not isinstance(values.get("base"), str | None):
        raise InputError(f"{path}: base must be the name of a profile: {', '.join(PROFILES)}.")
    return values


def read_profile(name: str) -> Values:
    if name not in PROFILES:
        raise InputError(
            f"{_format_unknown_name(name, 'params file or profile', PROFILES)} Profiles: {', '.join(PROFILES)}."
        )
    values = read_params_file(PROFILES[name])
    return read_profile(values.pop("base")) | values if "base" in values else values


def read_assignments(text: str) -> Values:
    """Parse `--set` text such as `a.b=1 c.d=[2, 3]`. Each value is YAML."""
    if len(text) > MAX_TEXT_LENGTH:
        raise InputError(f"--set has {len(text):,} characters, and the limit is {MAX_TEXT_LENGTH:,}.")
    # The lookbehind keeps the search linear in a long run of separators.
    prefix, *tokens = re.split(r"(?:^|(?<![\s,;])[\s,;]++)([A-Za-z_][\w.-]*+)\s*+=", text.strip())
    if prefix:
        raise InputError(f'--set takes name=value, as in "search.generations=10", but got {format_value(prefix)}.')
    reader, assignments = YamlReader("--set"), zip(tokens[::2], tokens[1::2], strict=True)
    return _collect_values(((key, reader.read_document(value, key)) for key, value in assignments), "--set")
