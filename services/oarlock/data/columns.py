"""Finds the prompt, the response or the text among a row's columns, in any of the usual layouts."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

from oarlock.data.messages import Messages, as_messages
from oarlock.data.rows import Row
from oarlock_common.config.data_settings import DataSettings
from oarlock_common.config.template import lookup
from oarlock_common.errors import InputError

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "question", *CONVERSATION_KEYS, "instruction", "problem", "query", "input")
ANSWER_KEYS = (
    "answer",
    "reward_model.ground_truth",
    "ground_truth",
    "label",
    "target",
    "solution",
    "response",
    "output",
)
RESPONSE_KEYS = (
    "response",
    "completion",
    "output",
    "solution",
    "answer",
    "target",
    "extra_info.answer",
    "reward_model.ground_truth",
)
TEXT_KEYS = ("text", "content")


@dataclass(frozen=True)
class Columns:
    """The names of the columns to read. They are chosen from a source's first row, and then required of every row."""

    first: str  # The prompt or text column.
    second: str | None  # The response or answer column. A conversation needs none.
    second_setting: str  # The job key that sets `second`, for error messages.
    third: str = ""  # The rejected-response or label column.

    @classmethod
    def of_text(cls, row: Row, data: DataSettings) -> Self:
        return cls(require(row, data.text_key, TEXT_KEYS, "data.text_key"), None, "")

    @classmethod
    def of_prompt(cls, row: Row, data: DataSettings) -> Self:
        prompt = require(row, data.prompt_key, PROMPT_KEYS, "data.prompt_key")
        chosen = data.answer_key
        setting = "data.answer_key"
        return cls(prompt, require(row, chosen, (), setting) if chosen else find(row, ANSWER_KEYS), setting)

    @classmethod
    def of_demonstration(cls, row: Row, data: DataSettings) -> Self:
        # Some datasets have a whole conversation, and beside it a copy of its first turn as `prompt`.
        whole = () if data.response_key else tuple(k for k in CONVERSATION_KEYS if _has_reply(lookup(row, k)))
        prompt = require(row, data.prompt_key, (*whole, *PROMPT_KEYS), "data.prompt_key")
        if not data.response_key and _has_reply(lookup(row, prompt)):
            return cls(prompt, None, "")
        return cls(prompt, require(row, data.response_key, RESPONSE_KEYS, "data.response_key"), "data.response_key")

    def __str__(self) -> str:
        return " and ".join(f"`{key}`" for key in (self.first, self.second, self.third) if key)

    def text(self, row: Row) -> str:
        return _as_text(self.first, value_of(row, self.first, "data.text_key"))

    def prompt(self, row: Row, placed: Collection[str]) -> str | Messages:
        """Returns the row's prompt, as text or messages.

        `placed` names the columns that `data.template` inserts itself, which are not appended to an `instruction`.
        """
        prompt = as_messages(value_of(row, self.first, "data.prompt_key"))
        if isinstance(prompt, list):
            return prompt
        parts = [_as_text(self.first, prompt)]
        if self.first.lower() == "instruction":  # Its subject is in Alpaca's `input`, or Dolly's `context`.
            extras = (key for key in ("input", "context") if key != self.second and key not in placed)
            parts += [_as_text(key, value) for key in extras if (value := lookup(row, key)) not in (None, "")]
        return "\n\n".join(parts)

    def answer(self, row: Row) -> Any:
        """Returns the row's reference answer unchanged, or None if the source has no such column."""
        if self.second and lookup(row, self.second) is None:
            raise _missing(row, self.second, self.second_setting)
        return lookup(row, self.second) if self.second else None

    def response(self, row: Row, prompt: str | Messages) -> str | Messages | None:
        """Returns the row's response, or None if the prompt is a conversation that already has its assistant turns."""
        is_chat = isinstance(prompt, list)
        ends_in_reply = isinstance(prompt, list) and prompt[-1]["role"] == "assistant"
        key = self.second or (None if ends_in_reply else find(row, RESPONSE_KEYS))
        if key is None or (ends_in_reply and not lookup(row, key)):
            return None if is_chat else ""
        value = value_of(row, key, "data.response_key")
        if isinstance(value, dict | list) or is_chat:  # After a text prompt, text that looks like JSON is still text.
            value = as_messages([value] if isinstance(value, dict) else value)
        return value if isinstance(value, list) else _as_text(key, value)


def _has_reply(value: Any) -> bool:
    messages = as_messages(value) if value else None
    return isinstance(messages, list) and any(message["role"] == "assistant" for message in messages)


def _has(row: Row, key: str) -> bool:
    """Returns whether the row has the column, even with an empty value.

    Otherwise an empty cell in the first row would choose another column for all rows.
    """
    return lookup(row, key) is not None or any(name.strip().lower() == key.lower() for name in row)


def value_of(row: Row, key: str, setting: str) -> Any:
    if not _has(row, key):
        raise _missing(row, key, setting)
    return "" if (value := lookup(row, key)) is None else value


def find(row: Row, usual: tuple[str, ...]) -> str | None:
    return next((key for key in usual if _has(row, key)), None)


def require(row: Row, chosen: str | None, usual: tuple[str, ...], setting: str) -> str:
    if found := find(row, (chosen,) if chosen else usual):
        return found
    raise _missing(row, chosen or usual[0], setting)


def _missing(row: Row, key: str, setting: str) -> InputError:
    present = ", ".join(name for name, value in row.items() if value is not None) or "no values"
    return InputError(f"there is no `{key}`; the row has {present}. Mend the row, or set {setting}.")


def _as_text(key: str, value: Any) -> str:
    if isinstance(value, str) or type(value) in (int, float):
        return str(value)
    raise InputError(f"`{key}` should be text, or a list of messages with `role` and `content`; got {value!r:.80}.")
