"""Reads JSON Lines and JSON: a record for each image, a mapping of file names to labels, or COCO annotations."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.data.listing import is_image_name
from pipeline.data.readers.csv_table import read_text
from pipeline.data.readers.names import is_plain_split_name
from pipeline.data.readers.table import Table
from pipeline.errors import InputError

MAX_COLUMNS = 20_000


def read_json_table(path: Path, file_heading: str | None) -> list[Table]:
    """Return the table in `path`, with a column for each path of keys, or none if the file has no records."""
    text, note = read_text(path)
    try:
        records = [_flatten_record(record) for record in _list_records(_parse_documents(text))]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON records ({type(error).__name__}: {error}).") from error
    headings = list(dict.fromkeys(key for record in records for key in record))
    if not headings or len(headings) > MAX_COLUMNS:
        return []
    columns = [[record.get(heading, "") for record in records] for heading in headings]
    return [Table(path, headings, columns, list(range(1, len(records) + 1)), "record", has_nulls=True, note=note)]


def format_cell(values: list[Any]) -> str:
    """Return the one distinct value of `values` as text, or a JSON list if there are several."""
    texts = [str(value).strip() for value in values if value is not None and value == value]
    return json.dumps(texts, ensure_ascii=False) if len(set(texts)) > 1 else "".join(texts[:1])


def _parse_documents(text: str) -> Any:
    """Return the one JSON document in `text`, or a list of the documents if there are several."""
    decoder, documents, offset = json.JSONDecoder(), [], 0
    while offset < len(text):
        if text[offset].isspace():
            offset += 1
        else:
            document, offset = decoder.raw_decode(text, offset)
            documents.append(document)
    return documents[0] if len(documents) == 1 else documents


def _list_records(document: Any) -> list[Any]:
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return []
    if {"images", "annotations", "categories"} <= document.keys():
        names = {category["id"]: category["name"] for category in document["categories"]}
        records = {image["id"]: {"file": image["file_name"], "label": []} for image in document["images"]}
        for annotation in document["annotations"]:
            records[annotation["image_id"]]["label"].append(names[annotation["category_id"]])
        return list(records.values())
    if any(map(is_image_name, document)):
        return [
            {"file": name} | (value if isinstance(value, dict) else {"label": value})
            for name, value in document.items()
        ]
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    lists = {key: value for key, value in lists.items() if isinstance(value[0], dict | list)}
    if lists and all(map(is_plain_split_name, lists)):
        return [{"split": split, "record": record} for split, records in lists.items() for record in records]
    return max(lists.values(), key=len, default=[])


def _flatten_record(record: Any) -> dict[str, str]:
    if isinstance(record, list):
        record = {f"column {index + 1}": value for index, value in enumerate(record)}
    values: dict[str, list[Any]] = {}
    for key, value in _iterate_leaves(record, ""):
        values.setdefault(key, []).append(value)
    return {key: format_cell(leaves) for key, leaves in values.items()}


def _iterate_leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield each scalar with its path of keys, such as `annotations/result/value/choices`."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _iterate_leaves(inner, f"{key}/{name}" if key else name)
    elif isinstance(value, list):
        for inner in value:
            yield from _iterate_leaves(inner, key)
    else:
        yield key or "file", value
