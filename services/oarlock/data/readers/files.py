"""Opens one data file with the reader for its format, which is chosen by the file's extension."""

from pathlib import Path, PurePath

from oarlock.data.readers.base import Table
from oarlock.data.readers.columnar import ColumnarRows
from oarlock.data.readers.textual import open_textual
from oarlock_common.errors import InputError

_TEXTUAL = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv", ".txt": "text"}
_COLUMNAR = {".parquet": "parquet", ".arrow": "arrow", ".arrows": "arrow", ".feather": "arrow"}
ENDINGS = ".jsonl, .json, .csv, .tsv or .txt (each with or without .gz), .parquet or .arrow"


def form_of(name: str) -> str | None:
    """Returns the format that a file name's extension means, or None if there is no reader for it."""
    name = name.lower()
    return _TEXTUAL.get(PurePath(name.removesuffix(".gz")).suffix) or _COLUMNAR.get(PurePath(name).suffix)


def open_file(path: Path, name: str, encoding: str | None) -> Table:
    """Opens a data file as a table of rows. `name` is what messages call the file."""
    form = form_of(path.name)
    if form is None:
        raise InputError(f"{name} is not a form of data that Oarlock reads. Give a file that ends in {ENDINGS}.")
    try:
        if form in _COLUMNAR.values():
            return ColumnarRows(path, name, form)
        return open_textual(path, name, form, encoding)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or error}. Check the path.") from None
