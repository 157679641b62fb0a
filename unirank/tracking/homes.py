"""Which study a name means, when several homes share a storage or a tracking server."""

import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from unirank.files import compute_digest
from unirank.storage import Location, wrap_storage_errors

_ID_FILE = "home-id"


def get_home_id(home: Path) -> str | None:
    """Return the id of `home`, or None if it has never started a study. A copy of a home has another id."""
    file = home / _ID_FILE
    return compute_digest([file.read_text(), str(home)]) if file.exists() else None


def create_home_id(home: Path) -> None:
    """Give `home` an id unless it has one. Raises `StorageError` if it can't be written."""
    file = home / _ID_FILE
    with wrap_storage_errors(file), FileLock(home / f".{_ID_FILE}.lock"):
        if not file.exists():
            Location.from_path(file).write_bytes(uuid.uuid4().hex.encode())


def select_current_studies[T](
    studies: Iterable[T], get_creator: Callable[[T], str | None], home_id: str | None
) -> list[T]:
    """Return the studies that one name can mean in a home. More than one makes the name ambiguous.

    `--fresh` supersedes only the studies that the same home created, and a home prefers its own.

    Args:
        studies: The studies of that name, newest first.
        get_creator: Returns the id of the home that created a study. The first release recorded none.
        home_id: The id of the home that uses the name.
    """
    newest_by_creator: dict[str | None, T] = {}
    for study in studies:
        newest_by_creator.setdefault(get_creator(study), study)
    if home_id and home_id in newest_by_creator:
        return [newest_by_creator[home_id]]
    return list(newest_by_creator.values())
