"""Identification of a file's format from its first bytes and its name."""

import codecs
import re
from collections.abc import Sequence

from unirank.datasets.readers import streams
from unirank.datasets.readers.csv import CsvFile
from unirank.datasets.readers.csv_layout import detect_layout
from unirank.datasets.readers.json_lines import JsonLinesFile
from unirank.datasets.readers.table_spec import Column, ParseOptions
from unirank.datasets.readers.workbooks import WORKBOOK_SUFFIXES, WorkbookSheet
from unirank.errors import UniRankError
from unirank.storage import Location

type TextFile = CsvFile | JsonLinesFile

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_JSON_OBJECT_PATTERN = re.compile(rb"""\s*\{\s*(\}|(["']).*?\2\s*:)""")
_UNSUPPORTED_SIGNATURES = {
    "an ORC file": rb"ORC[\x00-\x08\x0a-\x1f\x80-\xff].{0,200}[\x00-\x08]",
    "an Avro file": rb"Obj\x01",
    "an Arrow IPC (Feather) file": rb"ARROW1|FEA1|\xff\xff\xff\xff",
    "a SQLite database": rb"SQLite format 3\0",
    "a DuckDB database": rb".{8}DUCK.\0",
    "an HDF5 file": rb"\x89HDF",
    "a NumPy file": rb"\x93NUMPY",
    "a pickle": rb"\x80[\x02-\x05]",
    "a 7z archive": rb"7z\xbc\xaf",
    "a RAR archive": rb"Rar!\x1a",
    "a compressed or archived Parquet file": rb"PAR1\x15",
    "a JSON array": rb'\s*\[\s*\{\s*"',
    "an XML or HTML file": rb"\s*<(\?xml|(?i:!doctype|html))",
    "a Git LFS pointer": rb"version https://git-lfs",
}
_UNSUPPORTED_SUFFIXES = {".orc": "an ORC file", ".lance": "a Lance file", ".tfrecord": "a TFRecord file"}


def open_text_file(file: Location, expected_columns: Sequence[Column], options: ParseOptions) -> TextFile | None:
    """Return the reader of `file` if it is delimited text, JSON Lines or a workbook, or None if it is Parquet.

    `expected_columns` identify the header, and `options` give the encoding, separator and column names.

    Raises:
        UniRankError: The file is unreadable, has an unsupported format, or has no matching header.
    """
    try:
        with file.open() as stream:
            signature = stream.read(256)
    except OSError as error:
        reason = str(error).splitlines()[0] if file.exists() else "there is no such file."
        raise UniRankError(f"Cannot read {file}: {reason}") from error
    if signature.startswith(b"PAR1"):
        return None
    if signature.startswith(_WORKBOOK_SIGNATURES) and file.name.lower().endswith(WORKBOOK_SUFFIXES):
        return WorkbookSheet.open(file, expected_columns, options)
    _reject_unsupported_format(file, signature)
    with streams.open_text(file, options.encoding) as stream:
        prefix = stream.read(streams.PREFIX_BYTES)
    content = prefix.removeprefix(codecs.BOM_UTF8)
    _reject_unsupported_format(file, content)
    if content.startswith(_WORKBOOK_SIGNATURES):
        raise UniRankError(f"{file} holds a workbook or a zip archive.\nExtract it, or rename it to .xlsx or .zip.")
    if b"\0" in content[:1000]:
        raise UniRankError(f"{file} is neither Parquet nor CSV in {options.encoding}.\n{streams.ENCODING_HINT}")
    if _JSON_OBJECT_PATTERN.match(content):
        return JsonLinesFile.open(file, expected_columns, options.encoding)
    return CsvFile(file, options.encoding, detect_layout(file, prefix, expected_columns, options))


def _reject_unsupported_format(file: Location, content: bytes) -> None:
    names = [name for suffix, name in _UNSUPPORTED_SUFFIXES.items() if file.name.lower().endswith(suffix)]
    names += [name for name, pattern in _UNSUPPORTED_SIGNATURES.items() if re.match(pattern, content, re.DOTALL)]
    if names:
        raise UniRankError(f"{file} is {names[0]}, which is not supported.\nSave it as Parquet, CSV or JSON Lines.")
