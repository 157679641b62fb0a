"""Helpers for the tests of stored models and runs."""


def get_modification_times(directory):
    """Return the modification time of each path under `directory`."""
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}
