"""Normalizes conversations (OpenAI, ShareGPT and Alpaca formats) into the messages that chat templates take."""

import contextlib
import json
from typing import Any

from oarlock_common.errors import InputError

Messages = list[dict[str, Any]]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function", "function_call")
_EXPECTED = "a list of messages with `role` and `content`"


def as_messages(value: Any) -> Any:
    """Returns `value` as normalized messages if it is a conversation or one stored as JSON, and otherwise unchanged."""
    found = parsed(value)
    if found and isinstance(found, list) and all(map(_is_message, found)):
        return [_message(number, message) for number, message in enumerate(found, 1)]
    if isinstance(value, str) and value.lstrip().startswith(("[{'role':", "[{'content':", "[{'from':")):
        raise InputError("its messages are stored as printed Python, not as JSON. Write them with json.dumps.")
    if isinstance(value, list):
        raise InputError(f"expected text, or {_EXPECTED}; got {value!r:.80}.")
    return value


def as_history(value: Any) -> Messages:
    """Returns Alpaca's `history` column as messages. It may hold [user, assistant] pairs, or messages."""
    turns = parsed(value) or []
    if isinstance(turns, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        turns = [{"role": r, "content": t} for pair in turns for r, t in zip(("user", "assistant"), pair, strict=True)]
    if turns and not isinstance(turns := as_messages(turns), list):
        raise InputError(
            f"`history` should be a list of [user, assistant] pairs; got {value!r:.80}. Mend or rename it."
        )
    return turns


def as_tools(value: Any) -> list[Any] | None:
    tools = parsed(value)
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise InputError(f"`tools` should be a list of JSON schemas; got {value!r:.80}. Mend or rename it.")
    return _without_nulls(tools) or None


def parsed(value: Any) -> Any:
    """Parses a list or object that is stored as JSON text, as some exporters do. Other values pass through."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _without_nulls(value: Any) -> Any:
    """Removes null fields, recursively. Parquet gives every object in a column every field that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return ("role" in value and ("content" in value or "tool_calls" in value)) or ("from" in value and "value" in value)


def _message(number: int, message: dict[str, Any]) -> dict[str, Any]:
    fields = _without_nulls(message)
    role = str(fields.pop("role", None) or fields.pop("from", "")).strip().lower()
    role = _SHAREGPT_ROLES.get(role, role)
    content = fields.pop("content", fields.pop("value", None))
    if role not in _ROLES:
        raise InputError(f"message {number} has the role {role!r}. Use system, user, assistant or tool.")
    if role == "function_call":  # ShareGPT's way to write a tool call.
        role, content, fields["tool_calls"] = "assistant", "", content
    if calls := parsed(fields.pop("tool_calls", None)):
        fields["tool_calls"] = [_tool_call(number, call) for call in (calls if isinstance(calls, list) else [calls])]
        content = content or ""
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"expected {_EXPECTED}, but message {number} has no text.")
    return {"role": role, "content": content, **fields}


def _tool_call(number: int, call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"message {number} has a tool call with no function's `name`.")
    # Templates take the arguments as an object, and would quote OpenAI's JSON text a second time.
    function = {**function, "arguments": parsed(function.get("arguments", {}))}
    return {**(call if "function" in call else {}), "type": "function", "function": function}
