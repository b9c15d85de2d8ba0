"""Finds the prompt, the response or the text among a row's columns, in any of the usual layouts."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any, Self

from oarlock.data.rows import Row
from oarlock_common.errors import InputError
from oarlock_common.settings import DataSettings

PROMPT_KEYS = (
    "prompt",
    "question",
    "messages",
    "conversations",
    "conversation",
    "instruction",
    "problem",
    "query",
    "input",
)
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

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")

Messages = list[dict[str, Any]]


def lookup(row: Row, key: str) -> Any:
    """A column, or with dots a field inside one. Letter case matters only between two that differ by it."""
    if key in row:
        return row[key]
    for name in row:
        if name.strip().lower() == key.lower():
            return row[name]
    outer, dot, inner = key.partition(".")
    return lookup(value, inner) if dot and isinstance(value := lookup(row, outer), dict) else None


@dataclass(frozen=True)
class Columns:
    """Chosen from a source's first row, and then required of every row."""

    first: str  # The prompt's, or the text's.
    second: str | None  # The response's or the answer's.
    second_setting: str

    @classmethod
    def detect(cls, row: Row, kind: str, data: DataSettings) -> Self:
        if kind == "pretrain":
            return cls(_require(row, data.text_key, TEXT_KEYS, "data.text_key"), None, "")
        prompt = _require(row, data.prompt_key, PROMPT_KEYS, "data.prompt_key")
        if kind == "grpo":
            chosen, usual, setting = data.answer_key, ANSWER_KEYS, "data.answer_key"
            return cls(prompt, _require(row, chosen, usual, setting) if chosen else _find(row, usual), setting)
        value = as_messages(lookup(row, prompt))
        complete = isinstance(value, list) and value[-1]["role"] == "assistant"
        # A last user turn with no reply is left untrained, unless a column holds the reply.
        if not data.response_key and (complete or (_has_reply(value) and not _find(row, RESPONSE_KEYS))):
            return cls(prompt, None, "")
        return cls(prompt, _require(row, data.response_key, RESPONSE_KEYS, "data.response_key"), "data.response_key")

    def __str__(self) -> str:
        return " and ".join(f"`{key}`" for key in (self.first, self.second) if key)

    def text(self, row: Row) -> str:
        value = lookup(row, self.first)
        if value is None:
            raise _missing(row, self.first, "data.text_key")
        return _as_text(self.first, value)

    def prompt(self, row: Row) -> str | Messages:
        value = lookup(row, self.first)
        if value is None:
            raise _missing(row, self.first, "data.prompt_key")
        prompt = as_messages(value)
        if isinstance(prompt, list):
            return prompt
        text = _as_text(self.first, prompt)
        extra = lookup(row, "input") if self.first.lower() == "instruction" and self.second != "input" else None
        return f"{text}\n\n{_as_text('input', extra)}" if extra not in (None, "") else text  # Alpaca's two parts.

    def label(self, row: Row) -> Any:
        """The response or the answer, as it stands. None if the layout has no such column."""
        value = lookup(row, self.second) if self.second else None
        if self.second and value is None:
            raise _missing(row, self.second, self.second_setting)
        return value

    def response(self, row: Row) -> str | Messages | None:
        value = self.label(row)
        if value is None or isinstance(value := as_messages([value] if isinstance(value, dict) else value), list):
            return value
        return _as_text(self.second or "", value)


def history(row: Row) -> Messages:
    """Alpaca's earlier turns: a list of [user, assistant] pairs."""
    pairs = _parsed(lookup(row, "history")) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return []
    roles = ("user", "assistant")
    return [{"role": r, "content": _as_text("history", t)} for pair in pairs for r, t in zip(roles, pair, strict=True)]


def tools(row: Row) -> list[Any] | None:
    value = _parsed(lookup(row, "tools"))
    return value if value and isinstance(value, list) and all(isinstance(tool, dict) for tool in value) else None


def _has_reply(prompt: Any) -> bool:
    return isinstance(prompt, list) and any(message["role"] == "assistant" for message in prompt)


def _find(row: Row, usual: tuple[str, ...]) -> str | None:
    return next((key for key in usual if lookup(row, key) is not None), None)


def _require(row: Row, chosen: str | None, usual: tuple[str, ...], setting: str) -> str:
    if found := _find(row, (chosen,) if chosen else usual):
        return found
    raise _missing(row, chosen or usual[0], setting)


def _missing(row: Row, key: str, setting: str) -> InputError:
    present = ", ".join(name for name, value in row.items() if value is not None) or "no values"
    return InputError(f"there is no `{key}`; the row has {present}. Mend the row, or set {setting}.")


def _as_text(key: str, value: Any) -> str:
    if isinstance(value, str) or type(value) in (int, float):
        return str(value)
    raise InputError(f"`{key}` should be text, or a list of messages with `role` and `content`; got {value!r:.80}.")


def _parsed(value: Any) -> Any:
    """Some exporters store lists as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def as_messages(value: Any) -> Any:
    """A conversation in `role` and `content` form, if that is what `value` is. Otherwise `value`."""
    parsed = _parsed(value)
    if (
        parsed
        and isinstance(parsed, list)
        and all(isinstance(m, dict) and ("role" in m or "from" in m) for m in parsed)
    ):
        return [_message(number, message) for number, message in enumerate(parsed, 1)]
    if isinstance(value, str) and value.lstrip().startswith(("[{'role':", "[{'content':", "[{'from':")):
        raise InputError("its messages are stored as printed Python, not as JSON. Write them with json.dumps.")
    if isinstance(value, list):
        raise InputError(f"expected text, or a list of messages with `role` and `content`; got {value!r:.80}.")
    return value


def _message(number: int, message: dict[str, Any]) -> dict[str, Any]:
    # Parquet gives every message every field that any message has.
    fields = {key: value for key, value in message.items() if value is not None}
    role = str(fields.pop("role", None) or fields.pop("from", "")).strip().lower()
    role, content = _SHAREGPT_ROLES.get(role, role), fields.pop("content", fields.pop("value", None))
    if role not in _ROLES:
        raise InputError(f"message {number} has the role {role!r}. Use system, user, assistant or tool.")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if content is None and fields.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise InputError(f"expected a list of messages with `role` and `content`, but message {number} has no text.")
    return {"role": role, "content": content, **fields}
