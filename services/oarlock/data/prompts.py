"""A dataset of prompts, every row of which has been checked before training starts."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import xxhash

from oarlock.data.columns import Columns
from oarlock.data.rows import Rows
from oarlock.data.tokens import Tokens
from oarlock_common.errors import InputError
from oarlock_common.settings import DataSettings


@dataclass(frozen=True)
class Prompt:
    row: int  # Its index in the file, from 0.
    token_ids: list[int]
    arguments: dict[str, Any]  # For the reward: `prompt`, `answer` and the other columns.

    @cached_property
    def arguments_json(self) -> str:
        return json.dumps(self.arguments, default=str, sort_keys=True)


class PromptSet:
    """Indexed over the usable rows. The others are in `skipped`, each with its reason."""

    def __init__(self, name: str, rows: Rows, tokens: Tokens, data: DataSettings, limit: int | None) -> None:
        if not len(rows):
            raise InputError(f"{name} has no rows.")
        assert data.max_length
        self._rows, self._tokens, self._data = rows, tokens, data
        self._columns: Columns | None = None
        self._usable: list[int] = []
        self.lengths: list[int] = []
        self.skipped: dict[int, str] = {}
        self.argument_names: set[str] = set()
        digest = xxhash.xxh3_128()
        for row in range(min(len(rows), limit or len(rows))):
            prompt = self._read(row)
            length = len(prompt.token_ids)
            if length >= data.max_length:
                self.skipped[row] = f"{rows.where(row)} has {length} tokens, and data.max_length is {data.max_length}"
                continue
            self._usable.append(row)
            self.lengths.append(length)
            self.argument_names.update(prompt.arguments)
            digest.update(f"{prompt.token_ids}{prompt.arguments_json}".encode())
        if not self._usable:
            raise InputError(f"No prompt in {name} leaves room for an answer: {self.skipped[0]}. Raise that.")
        # Of what training sees, so moving the file or changing its line endings leaves it as it is.
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._usable)

    def __getitem__(self, index: int) -> Prompt:
        return self._read(self._usable[index])

    def _read(self, index: int) -> Prompt:
        row = self._rows[index]
        try:
            self._columns = self._columns or Columns.detect(row, self._data)
            prompt, answer = self._columns.read(row)
            token_ids = self._tokens.prompt_ids(prompt, row)
        except InputError as error:
            raise InputError(f"{self._rows.where(index)}: {error}") from None
        return Prompt(index, token_ids, {**row, "prompt": prompt, **({} if answer is None else {"answer": answer})})
