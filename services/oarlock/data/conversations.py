"""Finds the assistant turns in a rendered conversation, for the loss mask, without `{% generation %}` markers.

A turn's text is what the template adds to the prompt that the model would be given at that point. So the model learns
each turn in just the context in which it would write it.
"""

from typing import Any

from oarlock.data.messages import Messages
from oarlock.data.tokens import Span, Tokens
from oarlock_common.errors import InputError

_OPEN = "<think>"
_CLOSE = "</think>"


def trained_texts(
    tokens: Tokens, messages: Messages, first: int, tools: list[Any] | None
) -> list[tuple[str, list[Span]]]:
    """Renders a conversation as (text, loss-mask spans) pairs, for the assistant turns from index `first` on.

    Turns share a text for as long as each leaves the earlier ones as they were. A template that rewrites history, as
    Qwen3's drops old reasoning, gives several texts.
    """
    texts: list[tuple[str, list[Span]]] = []
    for index in range(max(first, 1), len(messages)):
        message = messages[index]
        says_something = message["content"].strip() or message.get("tool_calls")
        if message["role"] == "assistant" and says_something and message.get("weight") != 0:
            text, span = _turn(tokens, messages[: index + 1], tools)
            if texts and text.startswith(texts[-1][0][: texts[-1][1][-1][1]]):
                texts[-1] = (text, [*texts[-1][1], span])
            else:
                texts.append((text, [span]))
    return texts


def without_end(tokens: Tokens, text: str) -> str:
    """Strips trailing end tokens from the text, so that a response does not end up with two."""
    marker = next((marker for marker in tokens.end_markers if text.rstrip().endswith(marker)), None)
    return without_end(tokens, text.rstrip().removesuffix(marker)) if marker else text


def _turn(tokens: Tokens, messages: Messages, tools: list[Any] | None) -> tuple[str, Span]:
    """Returns the rendered conversation, and the character span of its last message."""
    prompt = tokens.render(messages[:-1], True, tools)
    text = tokens.render(messages, False, tools)
    start = len(prompt)
    if not text.startswith(prompt):  # Find the start by comparing with a turn that says something else.
        other = tokens.render([*messages[:-1], {"role": "assistant", "content": "\N{SNOWMAN}"}], False, tools)
        start = next((index for index, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), len(text))
    before = text[:start]
    said, after = _through_end_token(tokens, text[start:], messages)
    said = _with_reasoning(before, said, messages[-1]["content"])

    if not prompt.startswith(before.rstrip()):  # As with Mistral's, which moves the system message to the last turn.
        before, said = prompt, ("" if prompt[-1:].isspace() else before[len(before.rstrip()) :]) + said
    elif prompt.rstrip().endswith(_OPEN) and said.lstrip().startswith(_OPEN):  # The prompt opens the reasoning.
        before = prompt
        said = said.lstrip().removeprefix(_OPEN).lstrip()
    return before + said + after, (len(before), len(before + said))


def _through_end_token(tokens: Tokens, turn: str, messages: Messages) -> tuple[str, str]:
    """Cuts a rendered turn after the first end token that follows its words."""
    # The last words, because templates trim a message, and move its reasoning about. They are looked for
    # before the end tokens, in whose spelling a short response such as "end" might also be found.
    tail = messages[-1]["content"].rpartition(_CLOSE)[2].strip()[-40:]
    position = without_end(tokens, turn).rfind(tail) if tail else 0
    if position < 0:
        raise InputError(f"the chat template does not write message {len(messages)}, an assistant's turn, as given.")
    if any(call["function"]["name"] not in turn for call in messages[-1].get("tool_calls", ())):
        raise InputError(f"the chat template leaves out message {len(messages)}'s tool call. Use a model with tools.")
    if ends := [found + len(m) for m in tokens.end_markers if (found := turn.find(m, position + len(tail))) >= 0]:
        return turn[: min(ends)], turn[min(ends) :]
    return turn.rstrip("\n") + tokens.end_token(), ""  # The template ends a turn with plain text only.


def _with_reasoning(before: str, said: str, content: str) -> str:
    """Puts back reasoning that the template took out of the very turn being trained, as DeepSeek-R1's does."""
    reasoning, closed, _ = content.rpartition(_CLOSE)
    words = reasoning.rpartition(_OPEN)[2].strip()
    return reasoning + closed + said if words and _CLOSE not in said and not before.rstrip().endswith(_CLOSE) else said
