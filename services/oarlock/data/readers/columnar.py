"""Reads Parquet and Arrow files, with nested values as plain lists and dicts."""

import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from oarlock.data.readers.base import MAX_DEPTH, MAX_ROW_BYTES, Row, Struct, too_deep, too_large
from oarlock.data.readers.cache import converted_with_fingerprint
from oarlock_common.errors import InputError

_SLICE_BYTES = 8 << 20
_SLICE_ROWS = 1024


class ColumnarRows:
    """The rows of a Parquet or Arrow file, memory-mapped from an uncompressed copy in the cache.

    The user's file is never mapped, since they may truncate it.
    """

    def __init__(self, path: Path, name: str, form: str) -> None:
        self._name = name
        copy, self.fingerprint = converted_with_fingerprint(path, form, partial(_convert, path, name, form))
        try:
            with pa.memory_map(str(copy)) as mapped:
                reader = pa.ipc.open_stream(mapped.read_buffer())
                self._batches = list(reader)
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"{copy}, the cached copy of {name}, cannot be read ({error}). Delete it.") from None
        self._starts = [0, *accumulate(batch.num_rows for batch in self._batches)]
        self._nested = [f for f in reader.schema if "arrow.json" in str(f.type) or "struct<" in str(f.type)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        batch = bisect_right(self._starts, index) - 1
        one = self._batches[batch].slice(index - self._starts[batch], 1)
        try:
            row = one.to_pylist(maps_as_pydicts="strict")[0]
            return row | {field.name: _decoded(row[field.name], field.type) for field in self._nested}
        except (ValueError, KeyError, OverflowError, RecursionError, pa.ArrowException) as error:
            raise InputError(f"{self.where(index)} cannot be read ({error}). Mend or remove that row.") from None

    def where(self, index: int) -> str:
        return f"{self._name}, row {index + 1}"


def _decoded(value: Any, kind: pa.DataType) -> Any:
    """Marks structs as such, and parses the values of Arrow's JSON type, in which `datasets` keeps mixed types."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return Struct({field.name: _decoded(value[field.name], field.type) for field in kind})
    return [_decoded(item, kind.value_type) for item in value] if isinstance(value, list) else value


def _convert(path: Path, name: str, form: str, output: BinaryIO) -> None:
    batches = _checked(_parquet_batches(path) if form == "parquet" else _arrow_batches(path), name, form)
    first = next(batches, pa.record_batch({}))
    if twice := [column for column, count in Counter(first.schema.names).items() if count > 1]:
        raise InputError(f"{name} has the column {twice[0]!r} twice. Rename one.")
    for field in first.schema:
        if _depth(field.type) >= MAX_DEPTH:
            raise too_deep(f"{name}, column {field.name!r}")
    with pa.ipc.new_stream(output, first.schema) as writer:
        writer.write_batch(first)
        for batch in batches:
            writer.write_batch(batch)


def _checked(batches: Iterator[pa.RecordBatch], name: str, form: str) -> Iterator[pa.RecordBatch]:
    before = 0
    try:
        for batch in batches:
            if (row := _oversized(batch)) is not None:
                raise too_large(f"{name}, row {before + row + 1}")
            before += batch.num_rows
            yield batch
    except (OSError, pa.ArrowException) as error:
        reason = str(error).strip().rstrip(".")
        raise InputError(f"{name} cannot be read as {form.title()}: {reason}. Check that it is whole.") from None


def _oversized(batch: pa.RecordBatch) -> int | None:
    # A dictionary is shared by its rows, and would be counted in full for each.
    batch = batch.select([at for at, field in enumerate(batch.schema) if "dictionary<" not in str(field.type)])
    if batch.nbytes <= MAX_ROW_BYTES:
        return None
    return next((row for row in range(batch.num_rows) if batch.slice(row, 1).nbytes > MAX_ROW_BYTES), None)


def _depth(kind: pa.DataType) -> int:
    return max((1 + _depth(kind.field(at).type) for at in range(kind.num_fields)), default=0)


def _parquet_batches(path: Path) -> Iterator[pa.RecordBatch]:
    # By default a row group's whole column is read at once, however small the batches are.
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, arrow_extensions_enabled=True) as file:
        for group in range(file.num_row_groups):
            stated = file.metadata.row_group(group)
            if not stated.num_rows:
                continue
            # The stated size is far too low for values that repeat, so a few rows are measured as well.
            probe = next(file.iter_batches(4, [group], use_threads=False))
            row_bytes = max(1, stated.total_byte_size // stated.num_rows, probe.nbytes // probe.num_rows)
            size = min(_SLICE_ROWS, max(1, _SLICE_BYTES // row_bytes))
            yield from file.iter_batches(size, [group], use_threads=False)


def _arrow_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            yield from pa.ipc.open_stream(file)
        else:
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
