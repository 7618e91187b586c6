"""A YAML reader with size limits, whose numbers follow YAML 1.2.

It builds values from PyYAML's parser events. PyYAML's own loaders expand aliases without a limit, drop duplicate keys,
and apply the YAML 1.1 rules, by which `010` is 8, `1:30` is 90 and `2024-01-02` is a date.
"""

import re
from typing import Any

import yaml

from pipeline.errors import InputError

MAX_NODE_COUNT = 10_000  # with aliases expanded; the largest `space.interfaces` has 4,161 nodes
MAX_NESTING_DEPTH = 10
MAX_SCALAR_LENGTH = 4_000
MAX_SHOWN_KEY_LENGTH = 60

_TAG_PREFIX = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG_PREFIX + name for name in ("int", "float", "bool", "null", "seq", "map")}
_STRING_TAG = f"{_TAG_PREFIX}str"
_CONSTANTS = {"": None, "~": None, "null": None, **yaml.SafeLoader.bool_values}  # with YAML 1.1's yes, no, on and off


class MappingItems(list[tuple[str, Any]]):
    """A mapping's items in order, with any duplicate keys."""


def _parse_plain_scalar(text: str) -> Any:
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    digits = text if text.startswith("_") else text.replace("_", "")
    if re.fullmatch(r"[-+]?[0-9]+", digits):
        return int(digits)
    if re.fullmatch(r"[-+]?0(x[0-9a-fA-F]{1,16}|o[0-7]{1,22}|b[01]{1,64})", digits):
        return int(digits, 0)
    if re.fullmatch(r"[-+]?([0-9]++\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", digits):
        return float(digits)
    return text


class YamlReader:
    """Reads the documents of one `source`, which share `MAX_NODE_COUNT`. Errors name `source` and the dotted key."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.node_count = 0
        self.anchors: dict[str, tuple[Any, int]] = {}  # each anchor's value and node count

    def read_document(self, text: str | bytes, key: str = "") -> Any:
        """Return the value of the only document in `text`, with mappings as `MappingItems`."""
        try:
            self.parser = yaml.BaseLoader(text)
            self.parser.get_event()
            documents = []
            while isinstance(self.parser.get_event(), yaml.DocumentStartEvent):
                if (value := self._read_node(key, 0)) is not None:
                    documents.append(value)
                self.parser.get_event()
        except InputError:
            raise
        except (yaml.YAMLError, ValueError, OverflowError) as error:  # the scanner's last two are for `\U` escapes
            raise self._make_error(key, f"is not plain YAML in UTF-8: {error}") from None
        if len(documents) > 1:
            raise self._make_error(key, f"has {len(documents)} YAML documents. Remove the `---` between them.")
        return documents[0] if documents else None

    def _make_error(self, key: str, problem: str) -> InputError:
        return InputError(
            f"{self.source}: {key[:MAX_SHOWN_KEY_LENGTH]} {problem}" if key else f"{self.source} {problem}"
        )

    def _read_node(self, key: str, depth: int) -> Any:
        event, initial_count = self.parser.get_event(), self.node_count
        is_alias = isinstance(event, yaml.AliasEvent)
        if is_alias and event.anchor not in self.anchors:
            raise self._make_error(key, f"uses the alias *{event.anchor}, which is undefined or refers to itself.")
        self.node_count += self.anchors[event.anchor][1] if is_alias else 1
        if self.node_count > MAX_NODE_COUNT:
            raise self._make_error(key, f"exceeds the limit of {MAX_NODE_COUNT:,} YAML nodes, with aliases expanded.")
        if is_alias:
            return self.anchors[event.anchor][0]
        value = self._build_value(event, key, depth)
        if event.anchor:
            self.anchors[event.anchor] = value, self.node_count - initial_count
        return value

    def _build_value(self, event: Any, key: str, depth: int) -> Any:
        if event.tag not in {None, _STRING_TAG, *_PLAIN_TAGS}:
            raise self._make_error(key, f"is not plain YAML: it has the tag {event.tag}.")
        if isinstance(event, yaml.ScalarEvent):
            if len(event.value) > MAX_SCALAR_LENGTH:
                raise self._make_error(key, f"exceeds the limit of {MAX_SCALAR_LENGTH:,} characters in a key or value.")
            return _parse_plain_scalar(event.value) if event.implicit[0] or event.tag in _PLAIN_TAGS else event.value
        if depth >= MAX_NESTING_DEPTH:
            raise self._make_error(key, f"exceeds the limit of {MAX_NESTING_DEPTH} levels of nesting.")
        read_entry = self._read_item if isinstance(event, yaml.MappingStartEvent) else self._read_node
        entries = []
        while not self.parser.check_event(yaml.CollectionEndEvent):
            entries.append(read_entry(key, depth + 1))
        self.parser.get_event()
        return self._merge_items(entries, key) if isinstance(event, yaml.MappingStartEvent) else entries

    def _read_item(self, parent_key: str, depth: int) -> tuple[str, Any]:
        name = self._read_node(parent_key, depth)
        if isinstance(name, list):
            raise self._make_error(parent_key, "has a list or a mapping as a key.")
        return str(name), self._read_node(f"{parent_key}.{name}" if parent_key else str(name), depth)

    def _merge_items(self, items: list[tuple[str, Any]], key: str) -> MappingItems:
        """Expand the `<<` keys. Explicit keys take precedence, then earlier merged mappings."""
        merged = MappingItems(item for item in items if item[0] != "<<")
        names = {name for name, _ in merged}
        for value in (value for name, value in items if name == "<<"):
            for mapping in value if type(value) is list else [value]:
                if not isinstance(mapping, MappingItems):
                    raise self._make_error(key, "has a `<<` whose value is not a mapping or a list of mappings.")
                merged += [item for item in mapping if item[0] not in names]
                names.update(name for name, _ in mapping)
        return merged
