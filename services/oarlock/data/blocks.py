"""Groups a corpus into blocks of `data.max_length` tokens: its rows concatenated, each with its special tokens."""

import logging
import math
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import xxhash

from oarlock.data.columns import Columns
from oarlock.data.masking import BLOCK_KEY, text_columns
from oarlock.data.readers.cache import cached
from oarlock.data.rows import Row, Rows
from oarlock.data.tokens import Tokens, check_text
from oarlock_common.config.data_settings import DataSettings
from oarlock_common.errors import InputError

log = logging.getLogger(__name__)

_ROWS_A_CALL = 1000
_ROWS_A_REPORT = 1_000_000


class Blocks:
    """A table whose rows are fixed-length blocks of token ids.

    The corpus is tokenized once, into the cache. The last block may be short, so nothing is lost.
    """

    def __init__(self, rows: Rows, tokens: Tokens, data: DataSettings, limit: int | None) -> None:
        assert data.max_length
        self._rows = rows
        self._tokenizer = tokens.tokenizer
        self._data = data
        self._width = data.max_length
        self._enough = limit * self._width if limit else math.inf
        self._name = " and ".join(dict.fromkeys(map(rows.source, (0, len(rows) - 1))))
        recipe = (rows.fingerprint, tokens.fingerprint, data.text_key, data.bad_rows, self._enough)
        self.fingerprint = xxhash.xxh3_128_hexdigest(repr((*recipe, self._width)).encode())
        path = cached(self._name, f"blocks {recipe}", self._write)
        if not path.stat().st_size:
            raise InputError(f"{self._name} has no text. Check data.text_key.")
        self._ids = np.memmap(path, "<i4", "r")

    def _write(self, output: BinaryIO) -> None:
        written = 0
        layouts = dict[str, Columns]()
        for start in range(0, len(self._rows), _ROWS_A_CALL):
            if written >= self._enough:
                return
            if start and start % _ROWS_A_REPORT == 0:
                log.info("Tokenizing %s, once: %d of %d rows", self._name, start, len(self._rows))
            texts = list(self._texts(range(len(self._rows))[start : start + _ROWS_A_CALL], layouts))
            for ids in self._tokenizer(texts, verbose=False)["input_ids"] if texts else ():
                output.write(np.array(ids, "<i4").tobytes())
                written += len(ids)

    def _texts(self, indices: range, layouts: dict[str, Columns]) -> Iterator[str]:
        for index in indices:
            try:
                row = self._rows[index]
                source = self._rows.source(index)
                try:
                    layouts[source] = layouts.get(source) or text_columns(row, self._data.text_key)
                    check_text(text := layouts[source].text(row))
                except InputError as error:
                    raise InputError(f"{self._rows.where(index)}: {error}") from None
            except InputError as error:
                if self._data.bad_rows == "error":
                    raise
                log.warning("A row is dropped. %s", error)
                continue
            if text.strip():
                yield text

    def __len__(self) -> int:
        return math.ceil(len(self._ids) / self._width)

    def __getitem__(self, index: int) -> Row:
        return {BLOCK_KEY: self._ids[index * self._width : (index + 1) * self._width].tolist()}

    def where(self, index: int) -> str:
        return f"{self._name}, block {index + 1}"

    def source(self, index: int) -> str:
        return self._name
