"""Random access to the non-blank lines of a UTF-8 file, in place."""

import codecs
import os
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from oarlock.data.readers.base import MAX_ROW_BYTES, changed, too_large
from oarlock.data.readers.encoded import refuse_nul
from oarlock_common.errors import InputError

_BLOCK_BYTES = 1 << 20
_PAGE_BYTES = 1 << 14
_BLANK = re.compile(rb"(?:\s|\xef\xbb\xbf|\xc2\xa0|\xe3\x80\x80)*+")
_BLANK_STARTS = np.isin(np.arange(256), list(b" \t\r\n\v\f\xef\xc2\xe3"))
_BLANK_ENDS = np.isin(np.arange(256), list(b" \t\r\n\v\f\xbf\xa0\x80"))


class Lines:
    """A paged index of a file's lines. Its memory use follows the file's size (1/500 of it), not the row count.

    Pages are read with `pread` and checked against their hashes. An mmap would crash on a truncated file, and give
    wrong rows from an edited one. Raises UnicodeError if the file is not UTF-8.
    """

    def __init__(self, path: Path, name: str, longest: int = MAX_ROW_BYTES) -> None:
        self._path = path
        self._name = name
        self._longest = longest
        # For each page: its offset, the rows and the lines before it, and its hash.
        self._offsets, self._rows, self._lines, self._hashes = (array("Q") for _ in range(4))
        self._size = self._row_count = self._line_count = 0
        digest = xxhash.xxh3_128()
        for block in self._blocks():
            _check_utf8(block)
            plain = block if self._size else block.removeprefix(codecs.BOM_UTF8)
            digest.update(plain.replace(b"\r\n", b"\n") if b"\r" in plain else plain)
            if not block.endswith(b"\n"):
                digest.update(b"\n")
            self._index(block)
        self._offsets.append(self._size)
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, index: int) -> tuple[int, str]:
        """Returns the line's number in the file, and its text."""
        index = range(self._row_count)[index]
        page = bisect_right(self._rows, index) - 1
        lines = enumerate(self._read(page).split(b"\n"), self._lines[page] + 1)
        rows = ((number, line) for number, line in lines if not _BLANK.fullmatch(line))
        number, line = next(islice(rows, index - self._rows[page], None))
        # Joined files can have a byte-order mark at the start of any line.
        return number, line.decode().lstrip("\ufeff").rstrip("\r")

    def _blocks(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                yield block + file.readline(self._longest + 2)

    def _index(self, block: bytes) -> None:
        data = np.frombuffer(block, np.uint8)
        ends = np.flatnonzero(data == ord("\n"))
        if not block.endswith(b"\n"):
            ends = np.append(ends, len(block))
        starts = np.append(0, ends[:-1] + 1)
        if ends[-1] - starts[-1] > self._longest:  # Only the last line can be longer than a block.
            raise too_large(f"{self._name}, line {self._line_count + len(ends)}")
        ends = ends - (data[ends - 1] == ord("\r"))
        filled = ends > starts
        for line in np.flatnonzero(filled & _BLANK_STARTS[data[starts]] & _BLANK_ENDS[data[ends - 1]]).tolist():
            filled[line] = not _BLANK.fullmatch(block, starts[line], ends[line])
        firsts = np.flatnonzero(np.diff(starts // _PAGE_BYTES, prepend=-1))
        bounds = starts[firsts].tolist()
        view = memoryview(block)
        self._offsets.extend(self._size + start for start in bounds)
        self._rows.extend(((np.cumsum(filled) - filled)[firsts] + self._row_count).tolist())
        self._lines.extend((firsts + self._line_count).tolist())
        self._hashes.extend(
            xxhash.xxh3_64_intdigest(view[start:end])
            for start, end in zip(bounds, [*bounds[1:], len(block)], strict=True)
        )
        self._size += len(block)
        self._row_count += int(filled.sum())
        self._line_count += len(starts)

    def _read(self, page: int) -> bytes:
        start, end = self._offsets[page : page + 2]
        try:
            # Opened for each read, since a folder may have more files than a process may keep open.
            with self._path.open("rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                data = os.pread(file.fileno(), end - start, start)
        except OSError as error:
            raise InputError(f"Cannot read {self._path} any more: {error.strerror}. Resume when it is back.") from None
        if size != self._size or xxhash.xxh3_64_intdigest(data) != self._hashes[page]:
            raise changed(str(self._path))
        return data


def _check_utf8(block: bytes) -> None:
    refuse_nul(block)
    if not block.isascii():
        offsets = pa.py_buffer(np.array([0, len(block)], np.int32))
        try:  # Several times as fast as decoding.
            pa.StringArray.from_buffers(1, offsets, pa.py_buffer(block)).validate(full=True)
        except pa.ArrowInvalid:
            codecs.utf_8_decode(block, "strict", len(block) <= MAX_ROW_BYTES)  # An overlong line is cut anywhere.
