"""The mapping between dataclass fields and the keys of stored formats, and the check of a format's version.

Stored keys and `--json` keys never change. A field whose name differs from its key declares the key with `stored_as`.
"""

import dataclasses
from typing import Any

from unirank.errors import UniRankError

_ALIAS = "alias"  # pydantic reads the same metadata, so its adapters use the stored keys too
_OMIT_DEFAULT = "omit_default"


def stored_as(key: str) -> dict[str, str]:
    """Return the `metadata` of a dataclass field that is stored under `key`."""
    return {_ALIAS: key}


def add_field(default: Any) -> Any:
    """Return a dataclass field for a key that is added after a release.

    `to_stored` omits it while it has `default`, so the fingerprints of data that does not use it stay the same.
    """
    return dataclasses.field(default=default, metadata={_OMIT_DEFAULT: True})


def to_stored(value: Any) -> Any:
    """Return `value` with each nested dataclass as a dict under its stored keys, like `dataclasses.asdict`."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {
            _get_key(field): to_stored(getattr(value, field.name))
            for field in dataclasses.fields(value)
            if not (_OMIT_DEFAULT in field.metadata and getattr(value, field.name) == field.default)
        }
    if isinstance(value, dict):
        return {key: to_stored(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(to_stored, value))
    return value


def check_format_version(source: object, version: int, supported_version: int) -> None:
    """Raise `UniRankError`, naming the file `source`, if its format `version` is newer than `supported_version`."""
    if version > supported_version:
        raise UniRankError(
            f"{source} has format version {version}, which needs a newer UniRank."
            f"\nThis release reads versions up to {supported_version}."
        )


def _get_key(field: dataclasses.Field[Any]) -> str:
    return field.metadata.get(_ALIAS, field.name)
