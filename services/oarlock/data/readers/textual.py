"""Reads JSONL, JSON, CSV, TSV and plain text files."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, TextIO

from oarlock.data.readers.base import MAX_ROW_BYTES, Row, Table, too_large
from oarlock.data.readers.cache import converted
from oarlock.data.readers.delimited import delimited_records, find_layout
from oarlock.data.readers.encoded import EncodedFile
from oarlock.data.readers.json_rows import json_records, parse_row
from oarlock.data.readers.lines import Lines

log = logging.getLogger(__name__)


class LineRows:
    """A table with one row on each line of a file.

    `form` is `text`, `jsonl`, or `numbered`: a converted copy, whose lines start with their line number in the source.
    """

    def __init__(self, lines: Lines, name: str, form: str) -> None:
        self._lines = lines
        self._name = name
        self._form = form
        self.fingerprint = f"{form}-{lines.fingerprint}"

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Row:
        where, text = self._line(index)
        return {"text": text} if self._form == "text" else parse_row(text, where)

    def where(self, index: int) -> str:
        return self._line(index)[0]

    def _line(self, index: int) -> tuple[str, str]:
        number, text = self._lines[index]
        if self._form == "numbered":
            place, _, text = text.partition("\t")
            return f"{self._name}, {place}", text
        return f"{self._name}, line {number}", text


def open_textual(path: Path, name: str, form: str, encoding: str | None) -> Table:
    file = EncodedFile.inspect(path, name, encoding)
    while True:
        try:
            return _open(file, form)
        except UnicodeError:
            file = file.reconsidered()


def _open(file: EncodedFile, form: str) -> Table:
    head = file.head()
    if form in ("csv", "tsv"):
        layout = find_layout(head, "," if form == "csv" else "\t")
        for title in layout.titles:
            log.warning("%s: %r is taken as a title above the header, and left out.", file.name, title[:80])
        return _from_records(file, form, partial(delimited_records, layout=layout))
    if form != "text" and not _one_on_each_line(head, form):
        return _from_records(file, "json", json_records)
    path = file.path
    newline = None if "\r" in head and "\n" not in head else ""
    if file.zipped or file.encoding != "utf-8" or newline is None:
        path = converted(file.path, f"lines {file.encoding}", partial(_transcode, file, newline))
    return LineRows(Lines(path, file.name), file.name, "text" if form == "text" else "jsonl")


def _one_on_each_line(head: str, form: str) -> bool:
    first = head.lstrip().replace("\r", "\n").partition("\n")[0].rstrip()
    return first not in ("[", "{") if form == "jsonl" else first.startswith("{") and first.endswith("}")


def _transcode(file: EncodedFile, newline: str | None, output: BinaryIO) -> None:
    line, length = 1, 0  # Tracked here so that a small gzip file with one endless line cannot fill the disk.
    with file.text(newline) as text:
        while block := text.read(1 << 20).encode():
            output.write(block)
            line += (breaks := block.count(b"\n"))
            length = len(block) - block.rfind(b"\n") - 1 + (0 if breaks else length)
            if length > MAX_ROW_BYTES:
                raise too_large(f"{file.name}, line {line}")


def _from_records(file: EncodedFile, form: str, records: Callable[[TextIO, str], Iterator[tuple[int, str]]]) -> Table:
    def write(output: BinaryIO) -> None:
        previous = 0
        with file.text() as text:
            for count, (line, record) in enumerate(records(text, file.name), 1):
                place = f"line {line}, row {count}" if line == previous else f"line {line}"
                if len(encoded := record.encode()) > MAX_ROW_BYTES:
                    raise too_large(f"{file.name}, {place}")
                output.write(b"%b\t%b\n" % (place.encode(), encoded))
                previous = line

    path = converted(file.path, f"{form} {file.encoding}", write)
    return LineRows(Lines(path, file.name, longest=2 * MAX_ROW_BYTES), file.name, "numbered")
