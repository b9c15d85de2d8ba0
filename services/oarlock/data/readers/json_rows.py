"""Parses JSON rows: one from a JSONL line, or a stream of them from an array or a pretty-printed file."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from oarlock.data.readers.base import MAX_DEPTH, MAX_ROW_BYTES, Row, too_deep, too_large
from oarlock_common.errors import InputError

_SLICE = 1 << 20
_SPACE = re.compile(r"[\s\ufeff]*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def _unique(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return row


_ROWS = json.JSONDecoder(object_pairs_hook=_unique)
_EXTENTS = json.JSONDecoder(parse_int=str)


def parse_row(text: str, where: str) -> Row:
    try:
        row = _ROWS.decode(text)
    except RecursionError:
        raise too_deep(where) from None
    except KeyError as error:
        raise InputError(f"{where} has the key {error} twice in one object. Keep one of them.") from None
    except ValueError as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{where} is not JSON ({reason}). Put one object on each line.") from None
    if not isinstance(row, dict):
        raise InputError(f"{where} is not a JSON object. Put one object on each line.")
    if text.count("[") + text.count("{") > MAX_DEPTH and _depth(row) > MAX_DEPTH:
        raise too_deep(where)
    if _SURROGATE.search(text):
        try:
            json.dumps(row, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise InputError(f"{where} has {half}, half of a character that was cut in two. Remove it.") from None
    return row


def _depth(row: Row) -> int:
    depth = 0
    level = list[Any]([row])
    while level:
        children = (child for value in level for child in (value.values() if isinstance(value, dict) else value))
        depth = depth + 1
        level = [child for child in children if isinstance(child, dict | list)]
    return depth


def json_records(text: TextIO, name: str) -> Iterator[tuple[int, str]]:
    """Yields each value of an array, or of concatenated JSON, as its first line's number and its JSON on one line."""
    reader = _Reader(text, name)
    while mark := reader.peek():
        if mark != "[":
            yield reader.value()
            continue
        reader.skip()
        while reader.peek() != "]":
            yield reader.value()
            if reader.peek() == ",":
                reader.skip()
            elif reader.peek() != "]":
                problem = "a comma or ] should come here" if reader.peek() else "the file ends inside the array"
                raise InputError(f"{name}, line {reader.line} is not JSON ({problem}). Mend the file.")
        reader.skip()


class _Reader:
    """A streaming JSON scanner that holds one slice of the text at a time."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text = text
        self._name = name
        self._buffer = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """Returns the next character that is not white space, or "" at the end."""
        while True:
            if space := _SPACE.match(self._buffer, self._at):
                self.skip(space.end() - self._at)
            if self._at < len(self._buffer) or not self._refill():
                return self._buffer[self._at : self._at + 1]

    def skip(self, count: int = 1) -> None:
        self.line += self._buffer.count("\n", self._at, self._at + count)
        self._at += count

    def value(self) -> tuple[int, str]:
        line = self.line
        where = f"{self._name}, line {self.line}"
        if self.peek() not in ("{", ""):
            raise InputError(f"{where} is not a JSON object. Give an array of objects, or one object on each line.")
        while True:
            try:
                _, end = _EXTENTS.raw_decode(self._buffer, self._at)
                break
            except RecursionError:
                raise too_deep(where) from None
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if cut and len(self._buffer) - self._at > MAX_ROW_BYTES:
                    raise too_large(where) from None
                if not (cut and self._refill()):
                    self.skip(error.pos - self._at)
                    reason = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise InputError(f"{self._name}, line {self.line} is not JSON ({reason}). Mend the file.") from None
        value = self._buffer[self._at : end]
        self.skip(len(value))
        return line, value.replace("\n", " ")

    def _refill(self) -> bool:
        if more := self._text.read(_SLICE):
            self._buffer = self._buffer[self._at :] + more
            self._at = 0
        return bool(more)
