"""The rows of a JSONL file, a Parquet file or a Hub dataset, with their values' types left as they are."""

import json
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from oarlock.text_files import read_text
from oarlock_common.errors import InputError, describe

Row = dict[str, Any]


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...

    def where(self, index: int) -> str:
        """The row's place, as a person would look it up."""


def open_rows(source: str, config: str | None, split: str) -> Rows:
    """`source` is an absolute path, or a Hub name."""
    path = Path(source)
    if not path.is_absolute():
        return ArrowRows(f"{source} ({split})", _from_hub(source, config, split))
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {problem}. Give a JSONL or Parquet file, or the name of a Hub dataset.")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return JsonRows(path)
    if path.suffix.lower() != ".parquet":
        raise InputError(f"{path} is neither .jsonl nor .parquet. Convert it to one of those.")
    try:
        return ArrowRows(source, pq.ParquetFile(path).read())
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


class JsonRows:
    def __init__(self, path: Path) -> None:
        self._path = path
        # Not `splitlines`, which also cuts at characters that JSON allows inside a string. Joined files
        # can have a byte-order mark at the start of any line.
        lines = (line.removeprefix("\ufeff") for line in read_text(path).split("\n"))
        self._lines = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Row:
        try:
            row = json.loads(self._lines[index][1])
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"{self.where(index)} is not JSON ({reason}). Put one object on each line.") from None
        if not isinstance(row, dict):
            raise InputError(f"{self.where(index)} is not a JSON object. Put one object on each line.")
        return row

    def where(self, index: int) -> str:
        return f"{self._path}, line {self._lines[index][0]}"


class ArrowRows:
    def __init__(self, name: str, table: pa.Table) -> None:
        self._name, self._table = name, table

    def __len__(self) -> int:
        return self._table.num_rows

    def __getitem__(self, index: int) -> Row:
        return self._table.slice(index, 1).to_pylist()[0]

    def where(self, index: int) -> str:
        return f"{self._name}, row {index + 1}"


def _from_hub(name: str, config: str | None, split: str) -> pa.Table:
    import datasets

    try:
        return datasets.load_dataset(name, config, split=split).with_format("arrow")[:]
    except Exception as error:
        raise InputError(
            f"{name} is not a file here, and could not be loaded from the Hub. Check the name, data.config and "
            f"the split. ({' '.join(describe(error).split())[:400]})"
        ) from None
