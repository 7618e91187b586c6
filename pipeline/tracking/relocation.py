"""A default store (mlflow.db beside mlruns/) after its directory was moved or copied.

MLflow stores absolute artifact locations and has no API to change them, so they are updated in SQL.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

from mlflow.tracking._tracking_service.utils import _artifact_repos_cache
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri, resolve_uri_if_local
from sqlalchemy import make_url

from pipeline.runtime.console import print_status

DATABASE_NAME, ARTIFACT_DIRECTORY = "mlflow.db", "mlruns"
LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def relocate_artifacts(tracking_uri: str, launcher_run_id: str | None) -> None:
    """Point the artifact locations of a moved or copied SQLite store at the mlruns/ beside it.

    `launcher_run_id` is the run that `mlflow run` created before this process started.
    """
    database = Path(make_url(tracking_uri).database or "").resolve()
    if not database.is_file():
        return
    new_root = database.with_name(ARTIFACT_DIRECTORY)
    with closing(sqlite3.connect(database, timeout=20)) as connection:
        for old_root in _list_artifact_roots(connection) - {_format_root(new_root)}:
            try:
                with connection:
                    is_relocated = _relocate_root(connection, database, old_root, launcher_run_id)
            except sqlite3.OperationalError as error:
                if "readonly" not in str(error):
                    raise
                print_status(f"{database} is read-only, so its artifacts are still read from {old_root}.")
                return
            if is_relocated:
                _artifact_repos_cache.clear()
                print_status(f"The store was moved or copied from {old_root}. Its artifacts are now in {new_root}.")


def _format_root(directory: Path) -> str:
    return resolve_uri_if_local(f"{directory.as_posix()}/0").removesuffix("/0")


def _list_artifact_roots(connection: sqlite3.Connection) -> set[str]:
    """Return each local mlruns/ that holds an experiment's or a run's artifacts at MLflow's default location."""
    roots = connection.execute(
        "SELECT substr(location, 1, instr(location, suffix) + :length) FROM ("
        "  SELECT artifact_location || '/' AS location, :name || experiment_id || '/' AS suffix FROM experiments"
        "  UNION ALL SELECT artifact_uri, :name || experiment_id || '/' || run_uuid FROM runs"
        ") WHERE instr(location, suffix) GROUP BY 1",
        {"name": f"/{ARTIFACT_DIRECTORY}/", "length": len(ARTIFACT_DIRECTORY)},
    )
    return {root for (root,) in roots if is_local_uri(root, is_tracking_or_registry_uri=False)}


def _relocate_root(connection: sqlite3.Connection, database: Path, old_root: str, launcher_run_id: str | None) -> bool:
    """Return whether any location changed. A store whose artifacts were always elsewhere stays as it is."""
    new_root, old_directory = database.with_name(ARTIFACT_DIRECTORY), Path(local_file_uri_to_path(old_root))
    values = {"old": f"{old_root}/", "new": f"{_format_root(new_root)}/", "run_id": launcher_run_id}

    def replace_root(table: str, column: str, condition: str = "1") -> int:
        return connection.execute(
            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1)"
            f" WHERE instr({column}, :old) = 1 AND {condition}",
            values,
        ).rowcount

    run_paths = connection.execute(
        "SELECT substr(artifact_uri, length(:old) + 1) FROM runs WHERE instr(artifact_uri, :old) = 1", values
    ).fetchall()
    if any((new_root / path).is_dir() for (path,) in run_paths):
        return sum(replace_root(*location) for location in LOCATION_COLUMNS) > 0
    # No artifacts came with the database. Existing runs keep their locations, and only new runs use the new one.
    was_default_store = not old_directory.exists() or old_directory.with_name(DATABASE_NAME).exists()
    if was_default_store and database == Path.cwd() / DATABASE_NAME:
        return replace_root(*LOCATION_COLUMNS[0]) + replace_root(*LOCATION_COLUMNS[1], "run_uuid = :run_id") > 0
    return False
