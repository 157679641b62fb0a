"""Paths, commands and snapshot functions for the compatibility tests. Only documented names are imported."""

import contextlib
import hashlib
import io
import json
import shlex
import sqlite3
import sys
import tarfile
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq

from unirank.cli.app import main
from unirank.data.blocks import Dataset
from unirank.training.ranker import Ranker
from unirank.training.recipe import Recipe

RELEASE_DIRECTORY = Path(__file__).parent / "release_v1"
INPUT_DIRECTORY = RELEASE_DIRECTORY / "inputs"


def read_snapshot(name):
    """Return the parsed content of `release_v1/NAME.json`."""
    return json.loads((RELEASE_DIRECTORY / f"{name}.json").read_text())


def get_pinned_command(study):
    """Return the command of `study`, pinned to the blocks that the release prepared."""
    return (
        f"{read_snapshot('studies')[study]['command']} --fingerprint {read_snapshot('datasets')['shop']['fingerprint']}"
    )


def unpack_home(directory):
    """Extract the home that the release wrote into `directory`, and return its path."""
    with tarfile.open(RELEASE_DIRECTORY / "home.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory / "home"


def run_command(command, home, input_directory=INPUT_DIRECTORY):
    """Run `unirank COMMAND --json` in this process and return the parsed output.

    `{home}` and `{inputs}` in `command` are replaced by `home` and `input_directory`.
    """
    arguments = [argument.format(home=home, inputs=input_directory) for argument in shlex.split(command)]
    with (
        mock.patch.object(sys, "argv", ["unirank", *arguments, "--json"]),
        # `main` configures the process that it runs in, which here belongs to pytest.
        mock.patch("atexit.register"),
        mock.patch("signal.signal"),
        mock.patch("gc.set_threshold"),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
    ):
        try:
            main()
        except SystemExit as system_exit:
            assert not system_exit.code, f"unirank {shlex.join(arguments)} exited with status {system_exit.code}"
    return json.loads(stdout.getvalue())


def collect_key_paths(value, prefix=""):
    """Return the path of every key in a JSON value, such as `trials[].valid.click.auc`."""
    paths = set()
    if isinstance(value, dict):
        for key, child in value.items():
            path = f"{prefix}.{key}" if prefix else key
            paths |= {path} | collect_key_paths(child, path)
    elif isinstance(value, list):
        for child in value:
            paths |= collect_key_paths(child, f"{prefix}[]")
    return paths


def read_mlflow_names(home, study_name):
    """Return the sorted tag, metric and parameter names of a study's runs in `home/mlflow.db`."""
    study_runs = "SELECT run_uuid FROM tags WHERE key = 'unirank.study' AND value = ?"
    with contextlib.closing(sqlite3.connect(home / "mlflow.db")) as connection:
        return {
            table: sorted(
                key
                for (key,) in connection.execute(
                    f"SELECT DISTINCT key FROM {table} WHERE run_uuid IN ({study_runs})", (study_name,)
                )
            )
            for table in ("tags", "metrics", "params")
        }


def find_dataset_directory(home, fingerprint):
    """Return the directory under `home/datasets` whose manifest has `fingerprint`."""
    [directory] = [
        path.parent
        for path in home.glob("datasets/*/manifest.json")
        if json.loads(path.read_text())["fingerprint"] == fingerprint
    ]
    return directory


def open_release_datasets(directory):
    """Extract the home into `directory`, and return its datasets by name: `shop` and `positives`."""
    home = unpack_home(directory)
    return {
        name: Dataset.open(find_dataset_directory(home, snapshot["fingerprint"]))
        for name, snapshot in read_snapshot("datasets").items()
        if snapshot["in_home"]
    }


def hash_parquet_files(dataset_directory):
    """Return a hash of the column types and values of each Parquet file, independent of the file's encoding."""
    hashes = {}
    for path in sorted(dataset_directory.rglob("*.parquet")):
        table = pq.read_table(path)
        rows = [repr(row) for row in table.to_pylist()]
        if path.parent != dataset_directory:  # the codebook's tables are mappings, with no defined row order
            rows.sort()
        content = repr(([str(column_type) for column_type in table.schema.types], rows))
        hashes[path.relative_to(dataset_directory).as_posix()] = hashlib.sha256(content.encode()).hexdigest()[:16]
    return hashes


def get_weight_shapes(model, settings, schema):
    """Return the shape, as in `16x8`, of each tensor that a weights file of `model` holds."""
    ranker = Ranker(Recipe.resolve(model, settings, 0), schema)
    return {key: "x".join(map(str, tensor.shape)) for key, tensor in ranker.state_dict().items()}
