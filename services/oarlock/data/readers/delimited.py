"""Reads CSV and TSV, as spreadsheets and people save them. Every value stays text."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TextIO

from oarlock.data.readers.base import MAX_ROW_BYTES, too_large
from oarlock_common.errors import InputError

_MAX_TITLE_ROWS = 5
_SAMPLE_ROWS = 50


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header_line: int
    titles: tuple[str, ...] = ()  # Title rows above the header.
    spaced: bool = False  # The header has a space after each delimiter, so such spaces are not part of the values.


def find_layout(head: str, usual: str) -> Layout:
    """Detects the delimiter, the header's line and any title rows from the start of a file.

    The delimiter is the one under which the most rows are as wide as the header. With none, there is one column.
    `csv.Sniffer` would choose a comma for a TSV file whose values have quoted words between commas.
    """
    lines = io.StringIO(head, newline=None).readlines()
    stated = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', lines[0], re.IGNORECASE) if lines else None
    if stated:
        lines[0], usual = "\n", stated[1]
    best = Layout(usual, 2 if stated else 1)
    best_score = (0.0, 0)
    for delimiter in usual if stated else dict.fromkeys(usual + ",;\t|"):
        reader = csv.reader(lines, delimiter=delimiter)
        records = []
        line = 1
        with suppress(csv.Error):
            for cells in reader:
                if _filled(cells):
                    records.append((line, cells))
                line = reader.line_num + 1
        # A title has only its first cell filled.
        at = next((at for at, (_, cells) in enumerate(records[: _MAX_TITLE_ROWS + 1]) if _filled(cells[1:])), None)
        if at is None:
            continue
        line, header = records[at]
        widths = [len(cells) for _, cells in islice(records, at, at + _SAMPLE_ROWS)]
        share = widths.count(len(header)) / len(widths)
        # A word such as `text` on top is the header of one column, whose values may hold any delimiter.
        if at and (share <= 0.5 or len(widths) == 1 or re.fullmatch(r"[a-z_]+", records[0][1][0].strip())):
            continue
        if (score := (share, -at)) > best_score:
            titles = tuple(cells[0] for _, cells in records[:at])
            spaced = all(cell.startswith(" ") for cell in header[1:]) and not header[0].endswith(" ")
            best = Layout(delimiter, line, titles, spaced)
            best_score = score
    return best


def delimited_records(text: TextIO, name: str, layout: Layout) -> Iterator[tuple[int, str]]:
    """Yields each row as the number of the line that it starts on, and its JSON."""
    records = _records(text, name, layout)
    header_line, cells = next(records, (0, []))
    header = [cell.strip() for cell in cells]
    if twice := [column for column, count in Counter(header).items() if column and count > 1]:
        raise InputError(f"{name}, line {header_line}: the header has the column {twice[0]!r} twice. Rename one.")
    named = max((at for at, column in enumerate(header, 1) if column), default=0)
    for line, cells in records:
        if len(cells) < named or _filled(cells[named:]):
            raise InputError(
                f"{name}, line {line} has {len(cells)} values, but the header on line {header_line} has {named} "
                f"columns. Give every row a value for each, and put double quotes around any value that holds "
                f"{layout.delimiter!r} or a line break."
            )
        if [cell.strip() for cell in cells[:named]] == header[:named] and named > 1:
            raise InputError(f"{name}, line {line} repeats the header, as in files that were joined. Remove it.")
        pairs = enumerate(zip(header, cells, strict=False), 1)
        row = {column or f"column {at}": cell for at, (column, cell) in pairs if column or cell.strip()}
        yield line, json.dumps(row, ensure_ascii=False)


def _records(text: TextIO, name: str, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    start = layout.header_line
    size = 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in islice(iter(lambda: text.readline(MAX_ROW_BYTES + 1), ""), layout.header_line - 1, None):
            size += len(line)
            if size > MAX_ROW_BYTES:
                raise InputError(f"{too_large(f'{name}, line {start}')} Or close its quotes, if they are left open.")
            if "\0" in line:
                raise UnicodeError("NUL byte")
            yield line.lstrip("\ufeff")

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    reader = csv.reader(lines(), delimiter=layout.delimiter, skipinitialspace=layout.spaced, strict=True)
    try:
        for cells in reader:
            if _filled(cells):
                yield start, cells
            start = layout.header_line + reader.line_num
            size = 0
    except csv.Error as error:
        raise InputError(
            f"{name}, line {start} has a quoted value that does not end properly ({error}). Close the quotes, and "
            'write a quote inside them as "".'
        ) from None


def _filled(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)
