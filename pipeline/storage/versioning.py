"""Format versions, migrations and strict parsing, shared by every stored format."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from pipeline.errors import InputError

Document = dict[str, Any]


class StoredFormat(NamedTuple):
    """`migrations[i]` converts a document of version i + 1 to version i + 2."""

    migrations: tuple[Callable[[Document], Document], ...] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def upgrade_document(self, document: Document, version: object, label: str) -> Document:
        """Migrate `document` from `version` to the current version. Errors name the file as `label`."""
        if str(version) not in map(str, range(1, self.version + 1)):
            raise InputError(
                f"{label} has format version {version}, and this release reads up to version {self.version}."
                " Upgrade eblock-nas."
            )
        for migrate in self.migrations[int(str(version)) - 1 :]:
            document = migrate(document)
        return document


def parse_record[Record: BaseModel](model: type[Record], document: Document, label: str) -> Record:
    """Validate `document`. A missing or unknown key at any depth is an error, so no field loads as its default."""
    try:
        record = model.model_validate(document)
        problems = list(_find_key_mismatches(record.model_dump(mode="json"), document, ""))
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()]
    if problems:
        raise InputError(f"{label} does not match its format version ({'; '.join(problems[:5])}).")
    return record


def _find_key_mismatches(expected: Any, stored: Any, prefix: str) -> Iterator[str]:
    if isinstance(expected, dict) and isinstance(stored, dict):
        for key in expected | stored:
            if key in expected and key in stored:
                yield from _find_key_mismatches(expected[key], stored[key], f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}: {'missing' if key in expected else 'unknown'} key"
    elif isinstance(expected, list) and isinstance(stored, list) and expected and isinstance(expected[0], dict | list):
        for index, pair in enumerate(zip(expected, stored, strict=True)):
            yield from _find_key_mismatches(*pair, f"{prefix}{index}.")
