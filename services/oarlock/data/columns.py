"""Finds the prompt and the answer among a row's columns."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any, Self

from oarlock.data.rows import Row
from oarlock_common.errors import InputError
from oarlock_common.settings import DataSettings

PROMPT_KEYS = ("prompt", "question", "messages", "problem", "query")
ANSWER_KEYS = ("answer", "reward_model.ground_truth", "ground_truth", "label", "solution", "target", "response")

Messages = list[dict[str, Any]]


def lookup(row: Row, key: str) -> Any:
    """A column, or with dots a field inside one. None if there is none."""
    if key in row:
        return row[key]
    outer, dot, inner = key.partition(".")
    return lookup(row[outer], inner) if dot and isinstance(row.get(outer), dict) else None


@dataclass(frozen=True)
class Columns:
    prompt_key: str
    answer_key: str | None

    @classmethod
    def detect(cls, row: Row, data: DataSettings) -> Self:
        prompt_key = _find(row, data.prompt_key, PROMPT_KEYS)
        answer_key = _find(row, data.answer_key, ANSWER_KEYS)
        if prompt_key is None:
            raise _missing(row, data.prompt_key or "prompt", "data.prompt_key")
        if answer_key is None and data.answer_key:
            raise _missing(row, data.answer_key, "data.answer_key")
        return cls(prompt_key, answer_key)

    def read(self, row: Row) -> tuple[str | Messages, Any]:
        """The prompt and the answer. A conversation's closing assistant turn is an answer, never part of the prompt."""
        prompt, answer = _prompt(row, self.prompt_key), None
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            prompt, answer = prompt[:-1], prompt[-1]["content"]
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise InputError(f"`{self.prompt_key}` is empty. Fill it in, or remove the row.")
        if self.answer_key and (answer := lookup(row, self.answer_key)) is None:
            raise _missing(row, self.answer_key, "data.answer_key")
        return prompt, answer


def _find(row: Row, chosen: str | None, usual: tuple[str, ...]) -> str | None:
    for key in [chosen] if chosen else usual:
        for spelling in (key, *(name for name in row if name.strip().lower() == key.lower())):
            if spelling in row or lookup(row, spelling) is not None:
                return spelling
    return None


def _missing(row: Row, key: str, setting: str) -> InputError:
    present = ", ".join(name for name, value in row.items() if value is not None) or "no values"
    return InputError(f"there is no `{key}`; the row has {present}. Mend the row, or set {setting}.")


def _prompt(row: Row, key: str) -> str | Messages:
    value = lookup(row, key)
    if value is None:
        raise _missing(row, key, "data.prompt_key")
    if isinstance(value, str) and value.lstrip().startswith("["):  # Some exporters store messages as JSON text.
        with contextlib.suppress(ValueError, RecursionError):
            if _is_conversation(parsed := json.loads(value)):
                value = parsed
    if isinstance(value, str):
        return value
    if not _is_conversation(value):
        raise InputError(f"`{key}` should be text, or a list of messages with `role` and `content`; got {value!r:.80}.")
    # Parquet gives every message every field that any message has.
    return [{k: v for k, v in message.items() if v is not None or k == "content"} for message in value]


def _is_conversation(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        return False
    return isinstance(value.get("content"), str) or (value.get("content", "") is None and bool(value.get("tool_calls")))
