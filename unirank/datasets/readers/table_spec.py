"""The specification of a raw table: its files, its columns and their parse options.

Codebooks store these fields and their values, and dataset fingerprints hash them.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

from unirank.errors import UniRankError
from unirank.serialization import add_field, stored_as
from unirank.storage import Location

TYPE_SUFFIX_PATTERN = re.compile(r"(?<=.):(token|float|token_seq|float_seq)\s*$", re.IGNORECASE)  # RecBole's

ColumnKind = Literal[
    "integer",
    "number",
    "flag",  # a boolean
    "time",  # microseconds since the Unix epoch
    "id",  # a string, in which 7 and 7.0 are equal
    "category",  # like "id", in lower case
    "value",  # like "category", with numbers normalized, so that it can later be treated as numeric
    "list",  # a list of ids
    "integers",  # a list of integers
    "text",
]


@dataclass(frozen=True)
class Column:
    """A column to read, and the type to convert it to."""

    name: str  # the name in SQL, and in the files unless `aliases` is set
    kind: ColumnKind
    aliases: tuple[str, ...] = field(default=(), metadata=stored_as("spellings"))  # the names accepted in files
    required: bool = False  # a null value is an error
    optional: bool = False  # a file may lack the column
    separator: str | None = None  # between the entries of a list that is stored as a string

    @property
    def display_name(self) -> str:
        """The name that messages show: the first alias, or else `name`."""
        return (self.aliases or (self.name,))[0]

    def matches_name(self, name: str) -> bool:
        """Return whether `name`, from a file's header, refers to this column after `normalize_name`."""
        return normalize_name(name) in map(normalize_name, self.aliases or (self.name,))


@dataclass(frozen=True)
class ParseOptions:
    """Format options that cannot always be inferred from a file."""

    encoding: str = "utf-8"
    decimal: str | None = None  # the decimal separator; None infers it
    time_format: str | None = None  # a time unit or a date order; None infers it
    time_zone: str = "UTC"  # applies to timestamps without a zone, and defines days and hours
    # The reader sets this for each file.
    semicolon_delimited: bool = field(default=False, metadata=stored_as("semicolons"))
    # The rules that turn text into values. Benchmarks, and models that release 0.1.0 saved, have version 1.
    value_rules_version: int = add_field(1)
    null_values: tuple[str, ...] = add_field(())  # from version 2, the further strings that mean missing
    separator: str | None = add_field(None)  # between the columns of a text file; None infers it
    column_names: tuple[str, ...] = add_field(())  # the header of text files that have none


@dataclass(frozen=True)
class ImpressionSpec:
    """The layout of a log whose rows each hold a list of shown items. Columns are given by `Column.name`.

    Attributes:
        item_column: The column of lists.
        label_columns: The columns that label the list's items.
        label_separator: The text between an item and its label, as the "-" in "N26-1", if entries have labels.
    """

    item_column: str
    label_columns: tuple[str, ...] = ()
    label_separator: str | None = None


@dataclass(frozen=True)
class RawTable:
    """Files of any supported format, and the columns to read from each."""

    files: tuple[Location, ...]
    columns: tuple[Column, ...]
    parse_options: ParseOptions = field(default=ParseOptions(), metadata=stored_as("spelling"))
    nested: str | None = None  # a Parquet list-of-structs column to explode into one row per struct
    impressions: ImpressionSpec | None = add_field(None)  # each row expands into one row per shown item

    def find_column_indices(self, file: object, names: list[str]) -> dict[Column, int]:
        """Return the index of each column in `names`, the header of `file`. Absent optional columns are omitted.

        Raises:
            UniRankError: A column matches several names, or is absent and not optional.
        """
        indices = {}
        for column in self.columns:
            matches = [index for index, name in enumerate(names) if column.matches_name(name)]
            if len(matches) > 1 or not (matches or column.optional):
                problem = "has more than one" if matches else "has no"
                header = ", ".join(name.strip() for name in names)
                raise UniRankError(f"{file} {problem} column '{column.display_name}'.\nIts columns: {header[:600]}.")
            if matches:
                indices[column] = matches[0]
        return indices


def build_columns(kind: ColumnKind, *names: str, required: bool = False) -> tuple[Column, ...]:
    """Return a `Column` for each of `names`, all with the same `kind` and `required`."""
    return tuple(Column(name, kind, required=required) for name in names)


def normalize_name(name: str) -> str:
    """Return `name` in lower case without spaces, `_` or `-`, so that 'User ID' and 'userId' match user_id.

    A RecBole type suffix, as in user_id:token, is removed too.
    """
    return re.sub(r"[\s_-]+", "", TYPE_SUFFIX_PATTERN.sub("", name.lower()))
