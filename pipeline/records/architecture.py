"""`Architecture` as a field of a record."""

from typing import Annotated, Any

from pydantic import PlainSerializer

from pipeline.architecture import Architecture


def _serialize_by_name(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {name: _serialize_by_name(field) for name, field in value._asdict().items()}
    return list(map(_serialize_by_name, value)) if isinstance(value, tuple) else value


# Pydantic would serialize named tuples as positional arrays, to which fields could only be appended.
ArchitectureField = Annotated[Architecture, PlainSerializer(_serialize_by_name)]
