"""A chat's skeleton: the same messages with a unique marker for each text. Rendered, it shows what is left out.

Looking for the texts themselves would not do, since "5" or a second call to one function is found elsewhere.
"""

import re
from typing import Any, Literal, NamedTuple

from oarlock_common.chat.probes import Message, Messages
from oarlock_common.chat.reasoning import CLOSE, FIELDS, OPEN, field_reasoning, inline_reasoning

Kind = Literal["text", "reasoning", "call", "argument"]
_MARKER = re.compile(r"Oarlock(\d+)(text|reasoning|call|argument)\d+Mark")
_THINK_TAGS = re.compile(f"({OPEN}|{CLOSE})")


class Piece(NamedTuple):
    marker: str
    message: int  # The index of its message.
    kind: Kind


def pieces_in(text: str) -> list[Piece]:
    return [Piece(found[0], int(found[1]), found[2]) for found in _MARKER.finditer(text)]  # type: ignore[arg-type]


def after_last_piece(text: str) -> str:
    return _MARKER.split(text)[-1]


def skeleton(messages: Messages) -> Messages:
    """Returns the skeleton, which is the same for all chats of one structure."""
    ids: dict[str, str] = {}
    return [_Marker(index, ids).message(message) for index, message in enumerate(messages)]


class _Marker:
    def __init__(self, index: int, ids: dict[str, str]) -> None:
        self._index = index
        self._ids = ids
        self._count = 0

    def message(self, message: Message) -> Message:
        marked = {name: value for name, value in message.items() if name not in FIELDS}
        if message["role"] != "assistant":
            marked["content"] = self._text(message["content"], "text")
        else:
            block, rest = inline_reasoning(message["content"])
            marked["content"] = self._tagged(block, "reasoning") + self._tagged(rest, "text")
            if thought := field_reasoning(message):
                marked[FIELDS[0]] = self._text(thought, "reasoning")
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._call(call) for call in calls]
        return marked | self._id(message, "tool_call_id") | ({"name": "name"} if "name" in message else {})

    def _text(self, text: str, kind: Kind) -> str:
        self._count += 1
        return f"Oarlock{self._index}{kind}{self._count}Mark" if text.strip() else text

    def _tagged(self, text: str, kind: Kind) -> str:
        return "".join(part if part in (OPEN, CLOSE) else self._text(part, kind) for part in _THINK_TAGS.split(text))

    def _id(self, fields: dict[str, Any], name: str) -> dict[str, str]:
        return {name: self._ids.setdefault(str(fields[name]), f"id{len(self._ids):07d}")} if name in fields else {}

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = {"name": self._text("name", "call"), "arguments": self._value(call["function"]["arguments"])}
        return {"type": "function", "function": function} | self._id(call, "id")

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._text("key", "argument"): self._value(each) for each in value.values()}
        if isinstance(value, list):
            return [self._value(each) for each in value]
        if isinstance(value, str):
            return self._text(value, "argument")
        return bool(value) * type(value)(1) if type(value) in (int, float) else value
