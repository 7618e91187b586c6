"""`history.parquet`: a row for each child in order of birth, with the rest of the `SearchState` as metadata."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.records.search import Child, SearchState
from pipeline.storage.migrations import upgrade_search_state_v1
from pipeline.storage.versioning import StoredFormat, parse_record

HISTORY_FILE = "history.parquet"
HISTORY_FORMAT = StoredFormat((upgrade_search_state_v1,))
SCHEMA = pa.schema(
    {
        "birth": pa.int64(),
        "generation": pa.int64(),
        "chromosome": pa.string(),
        "parents": pa.list_(pa.int64()),
        "fitness": pa.float64(),
        "final_fitness": pa.float64(),
        "finalist_accuracy": pa.float64(),
        "param_count": pa.int64(),
        "macs": pa.int64(),
        "latency_ms": pa.float64(),
        "flash_bytes": pa.int64(),
        "ram_bytes": pa.int64(),
        "failure": pa.string(),
        "pareto": pa.bool_(),
    }
)


def build_history_table(state: SearchState) -> pa.Table:
    space = state.make_space()
    front = {child.birth for child in state.find_pareto_front()}
    rows = [
        vars(child) | {"chromosome": space.format_chromosome(child.chromosome), "pareto": child.birth in front}
        for child in state.history
    ]
    metadata = {"format_version": str(HISTORY_FORMAT.version), "state": state.model_dump_json(exclude={"history"})}
    return pa.Table.from_pylist(rows, SCHEMA.with_metadata(metadata))


def write_history(path: Path, state: SearchState) -> None:
    pq.write_table(build_history_table(state), path)


def read_history(path: Path) -> SearchState:
    table = pq.read_table(path)
    metadata, rows = table.schema.metadata, table.drop_columns("pareto").to_pylist()
    document = json.loads(metadata[b"state"]) | {"history": rows}
    document = HISTORY_FORMAT.upgrade_document(document, metadata[b"format_version"].decode(), HISTORY_FILE)
    state = parse_record(SearchState, document | {"history": []}, HISTORY_FILE)
    space = state.make_space()  # which defines the text form of a chromosome
    state.history = [
        parse_record(Child, row | {"chromosome": space.split_genes(row["chromosome"])}, HISTORY_FILE)
        for row in document["history"]
    ]
    return state
