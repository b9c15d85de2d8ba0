"""Small made-up chats, whose rendering shows how a chat template behaves."""

import os
from collections.abc import Callable
from typing import Any

from oarlock_common.errors import InputError

Message = dict[str, Any]
Messages = list[Message]
Tools = list[Any] | None
# Takes messages, whether to add the generation prompt, and tool schemas. Raises InputError if the template does.
Render = Callable[[Messages, bool, Tools], str]

# Words that no template has, and that none escapes.
ASKED, SAID, THOUGHT, TOLD, FUNCTION, ARGUMENT = (
    f"Oarlock{word}Mark" for word in ("Asked", "Said", "Thought", "Told", "Function", "Argument")
)
QUESTION: Message = {"role": "user", "content": ASKED}
REPLY: Message = {"role": "assistant", "content": SAID}
RESULT: Message = {"role": "tool", "content": TOLD}
SCHEMA = {
    "name": FUNCTION,
    "description": "A tool.",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
}
TOOLS = [{"type": "function", "function": SCHEMA}]


def calling(count: int = 1, name: str = FUNCTION) -> Message:
    """Returns an assistant turn of `count` tool calls."""
    call = {"type": "function", "function": {"name": name, "arguments": {"key": ARGUMENT}}}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def tried(render: Render, messages: Messages, prompt: bool = False, tools: Tools = None) -> str:
    """Returns the rendered chat, or "" if the template refuses it."""
    try:
        return render(messages, prompt, tools)
    except InputError:
        return ""


def shared_start(first: str, second: str) -> str:
    """Returns the longest text that both begin with."""
    return os.path.commonprefix([first, second])  # noqa: RUF071
