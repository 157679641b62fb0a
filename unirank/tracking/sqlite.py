"""Direct SQL on MLflow's SQLite database, for what its API lacks: copying runs with their ids, and moving artifacts."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from unirank.errors import UniRankError
from unirank.storage import Location, wrap_storage_errors

RUN_KEY_TAG = "unirank.key"  # identifies a run within its study
STUDY_ID_TAG = "unirank.study_id"
WRITTEN_AT_TAG = "unirank.written"  # the Unix time of the last write
WINNER_TAG = "unirank.winner"  # on a parent run: the id of the run that holds the study's model
_RUN_TABLES = ("runs", "params", "tags", "metrics", "latest_metrics")
_SHARED_TABLES = ("alembic_version", "experiments")
_REMOVABLE_TAGS = "'unirank.weights', 'unirank.error'"


def export_study(database: Path, study_id: str, target: Location) -> None:
    """Write the runs of `study_id` in `database` to a new MLflow database at `target`, or raise `StorageError`.

    With one file per study, homes that share a storage do not overwrite each other's records.
    """
    with (
        wrap_storage_errors(target),
        target.write_atomically() as temp_path,
        _open_with_source(temp_path, database) as connection,
    ):
        schema = connection.execute("SELECT sql FROM source.sqlite_master WHERE name NOT LIKE 'sqlite_%'").fetchall()
        for (statement,) in schema:
            connection.execute(statement)
        for table in _SHARED_TABLES:
            connection.execute(f"INSERT INTO main.{table} SELECT * FROM source.{table}")
        run_ids_query = "SELECT run_uuid FROM source.tags WHERE key = ? AND value = ?"
        for table in _RUN_TABLES:
            rows_query = f"SELECT * FROM source.{table} WHERE run_uuid IN ({run_ids_query})"
            connection.execute(f"INSERT INTO main.{table} {rows_query}", (STUDY_ID_TAG, study_id))


def merge_study(database: Path, experiment_id: str, source: Location) -> None:
    """Import the runs of an exported study that `database` lacks, or holds in an older version.

    Args:
        database: The SQLite file to update.
        experiment_id: The experiment in `database` that receives the runs.
        source: A file written by `export_study`.

    Raises:
        UniRankError: `source` is unreadable or corrupt.
    """
    try:
        with (
            wrap_storage_errors(source, "read"),
            source.open_local_copy() as source_path,
            _open_with_source(database, source_path) as connection,
        ):
            connection.execute(
                """CREATE TEMP TABLE newer AS SELECT exported.run_uuid
                FROM source.tags exported LEFT JOIN main.tags existing USING (run_uuid, key)
                WHERE key = ? AND CAST(exported.value AS REAL) > CAST(COALESCE(existing.value, 0) AS REAL)""",
                (WRITTEN_AT_TAG,),
            )
            connection.execute(f"DELETE FROM main.tags WHERE run_uuid IN newer AND key IN ({_REMOVABLE_TAGS})")
            # Runs that were rebuilt here from the journal have new ids, and the originals replace them.
            connection.execute(
                f"""UPDATE main.runs SET lifecycle_stage = 'deleted' WHERE run_uuid IN (
                    SELECT existing.run_uuid FROM ({_build_run_keys_query("main")}) existing
                    JOIN ({_build_run_keys_query("source")}) USING (study_id, run_key)
                ) AND run_uuid NOT IN (SELECT run_uuid FROM source.runs)"""
            )
            for table in _RUN_TABLES:
                # Different MLflow versions may have written the two databases.
                shared_columns = _get_columns(connection, "main", table) & _get_columns(connection, "source", table)
                columns = ", ".join(f'"{name}"' for name in shared_columns)
                rows_query = f"SELECT {columns} FROM source.{table} WHERE run_uuid IN newer"
                connection.execute(f"INSERT OR REPLACE INTO main.{table} ({columns}) {rows_query}")
            connection.execute("UPDATE main.runs SET experiment_id = ? WHERE run_uuid IN newer", (int(experiment_id),))
    except sqlite3.DatabaseError as error:
        raise UniRankError(
            f"Cannot import MLflow runs from {source}: {error}.\nIf the file is corrupt, delete it."
        ) from error


def relocate_run_artifacts(database: Path, run_id: str, current_uri: str, artifact_root: Location) -> None:
    """Set the artifact URI of `run_id` in `database` to its directory under `artifact_root`.

    Existing artifacts at `current_uri` are copied, not moved, because they may belong to another home.
    """
    new_uri = _build_artifact_uri(artifact_root, run_id)
    if current_uri == new_uri:
        return
    source = Location.from_path(unquote(current_uri) if current_uri.startswith("file:") else current_uri)
    target = artifact_root / run_id / "artifacts"
    with wrap_storage_errors(target):
        if source.is_directory() and source != target:
            source.copy_to(target)
    with _open_database(database) as connection:
        connection.execute("UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?", (new_uri, run_id))


def update_artifact_uris(database: Path, artifact_root: Location) -> None:
    """Rewrite the absolute URIs in `database` for each run whose artifacts were moved or copied to `artifact_root`."""
    with _open_database(database) as connection, wrap_storage_errors(artifact_root, "read"):
        runs = connection.execute("SELECT run_uuid, artifact_uri FROM runs").fetchall()
        old_uris = {run_id: uri for run_id, uri in runs if uri != _build_artifact_uri(artifact_root, run_id)}
        if not old_uris:
            return
        for run_id in old_uris.keys() & {child.name for child in artifact_root.list_children()}:
            new_uri = _build_artifact_uri(artifact_root, run_id)
            parameters = {"old": old_uris[run_id], "new": new_uri, "id": run_id, "root": artifact_root.uri}
            for statement in (
                "runs SET artifact_uri = :new WHERE run_uuid = :id",
                "experiments SET artifact_location = :root WHERE instr(:old, artifact_location || '/' || :id) = 1",
                "model_versions SET source = replace(source, :old, :new)",
                "model_versions SET storage_location = replace(storage_location, :old, :new)",
            ):
                connection.execute(f"UPDATE {statement}", parameters)


def find_best_run_id(database: Path, study_name: str) -> str | None:
    """Return the id of the run that holds the model of the newest study named `study_name` in `database`.

    The result is None if there is no such run, or if several homes have used the name.
    """
    statement = """
        SELECT winner.value, home.value FROM runs
        JOIN tags name ON name.run_uuid = runs.run_uuid AND name.key = 'unirank.study' AND name.value = ?
        JOIN tags kind ON kind.run_uuid = runs.run_uuid AND kind.key = 'unirank.kind' AND kind.value != 'trial'
        LEFT JOIN tags winner ON winner.run_uuid = runs.run_uuid AND winner.key = ?
        LEFT JOIN tags home ON home.run_uuid = runs.run_uuid AND home.key = 'unirank.home'
        WHERE lifecycle_stage = 'active' ORDER BY start_time DESC"""
    with suppress(sqlite3.Error), _open_database(database) as connection:  # the fallback to MLflow reports the error
        rows = connection.execute(statement, (study_name, WINNER_TAG)).fetchall()
        return rows[0][0] if len({home_id for _, home_id in rows}) == 1 else None
    return None


def _build_artifact_uri(artifact_root: Location, run_id: str) -> str:
    return f"{artifact_root.uri}/{run_id}/artifacts"


@contextmanager
def _open_database(database: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        yield connection


@contextmanager
def _open_with_source(database: Path, source: Path) -> Iterator[sqlite3.Connection]:
    """Open one transaction on `database`, in which the schema `source` is a consistent snapshot of `source`."""
    with _open_database(database) as connection:
        connection.execute("ATTACH ? AS source", (str(source),))
        connection.execute("BEGIN")
        yield connection


def _build_run_keys_query(schema_name: str) -> str:
    return f"""SELECT run_uuid, study_tag.value AS study_id, key_tag.value AS run_key
        FROM {schema_name}.tags study_tag JOIN {schema_name}.tags key_tag USING (run_uuid)
        WHERE study_tag.key = '{STUDY_ID_TAG}' AND key_tag.key = '{RUN_KEY_TAG}'"""


def _get_columns(connection: sqlite3.Connection, schema_name: str, table: str) -> set[str]:
    return {name for (name,) in connection.execute("SELECT name FROM pragma_table_info(?, ?)", (table, schema_name))}
