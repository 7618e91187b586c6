"""The base class of every group of settings, and the field types that they share."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


def _parse_count(value: Any) -> Any:
    if not isinstance(value, str):
        return int(value) if isinstance(value, float) and value.is_integer() else value
    match = re.fullmatch(r"\s*(\d{1,200}(?:\.\d+)?(?:e\+?\d{1,2})?)\s*([kmg]?)\s*", value.lower().replace("_", ""))
    if not match:
        raise ValueError("write a count such as 250000, 250k, 15M or 1.2G")
    return round(float(match[1]) * 1000 ** ["", "k", "m", "g"].index(match[2]))


def _parse_byte_count(value: Any) -> Any:
    if not isinstance(value, str):
        return _parse_count(value)
    match = re.fullmatch(r"\s*(\d{1,200}(?:\.\d+)?)\s*(?:([kKM])(i?))?B?\s*", value.replace("_", ""))
    if not match:
        raise ValueError("write a number of bytes such as 80000, 256kB, 256KiB or 1.5MB")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** {None: 0, "M": 2}.get(match[2], 1))


def _parse_list(value: Any) -> Any:
    """Accept a single value or a comma-separated string as a list."""
    if isinstance(value, str):
        return [int(part) if part.strip().isdecimal() else part.strip() for part in value.split(",")]
    return value if isinstance(value, list | tuple) else [value]


def _check_choices[T](values: tuple[T, ...]) -> tuple[T, ...]:
    if not values:
        raise ValueError("give at least one choice")
    if len(set(values)) < len(values):
        raise ValueError("a choice is listed twice")
    return values


Count = Annotated[int, BeforeValidator(_parse_count), Field(gt=0)]
ByteCount = Annotated[int, BeforeValidator(_parse_byte_count), Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
type ListOf[T] = Annotated[tuple[T, ...], BeforeValidator(_parse_list)]
type Choices[T] = Annotated[tuple[T, ...], BeforeValidator(_parse_list), AfterValidator(_check_choices)]
