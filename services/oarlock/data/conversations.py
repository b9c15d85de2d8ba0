"""Finds the assistant's turns in a rendered conversation, without relying on generation markers.

A turn's text is what the template adds to the prompt that the model would be given at that point. So the
model learns each turn in just the context in which it would write it.
"""

from typing import Any

from oarlock.data.columns import Messages
from oarlock.data.tokens import Span, Tokens
from oarlock_common.errors import InputError


def trained_texts(
    tokens: Tokens, messages: Messages, first: int, tools: list[Any] | None
) -> list[tuple[str, list[Span]]]:
    """Texts with their trained spans, for the assistant's turns from index `first` on.

    Turns share a text for as long as each leaves the earlier ones as they were. A template that rewrites
    history, as Qwen3's drops old reasoning, gives several texts.
    """
    texts: list[tuple[str, list[Span]]] = []
    for index in range(max(first, 1), len(messages)):
        message = messages[index]
        if message["role"] == "assistant" and (message["content"].strip() or message.get("tool_calls")):
            text, span = _turn(tokens, messages[: index + 1], tools)
            if texts and text.startswith(texts[-1][0][: texts[-1][1][-1][1]]):
                texts[-1] = (text, [*texts[-1][1], span])
            else:
                texts.append((text, [span]))
    return texts


def without_end(tokens: Tokens, text: str) -> str:
    """A response that already ends in an end token would otherwise get two."""
    marker = next((marker for marker in tokens.end_markers if text.rstrip().endswith(marker)), None)
    return without_end(tokens, text.rstrip().removesuffix(marker)) if marker else text


def _turn(tokens: Tokens, messages: Messages, tools: list[Any] | None) -> tuple[str, Span]:
    prompt, text = tokens.render(messages[:-1], True, tools), tokens.render(messages, False, tools)
    # The last words, because templates trim a message, and move its reasoning about.
    tail = messages[-1]["content"].rpartition("</think>")[2].strip()[-40:]
    start = len(prompt) if text.startswith(prompt) else _parting(tokens, messages, tools, prompt, text)
    position = text.rfind(tail, start, _before_last_marker(tokens, text, start)) if tail else start
    if position < 0:
        raise InputError(f"the chat template does not write message {len(messages)}, an assistant's turn, as given.")
    ends = [found + len(m) for m in tokens.end_markers if (found := text.find(m, position + len(tail))) >= 0]
    if ends:
        return text, (start, min(ends))
    if not tokens.eos:
        raise InputError("the tokenizer has no end token, so the model could not learn to stop.")
    text = text.rstrip("\n") + tokens.eos  # The template ends a turn with plain text only.
    return text, (start, len(text))


def _before_last_marker(tokens: Tokens, text: str, start: int) -> int:
    """So that a short answer such as "end" is not found inside the end token's own spelling."""
    return max(start, len(without_end(tokens, text)))


def _in_common(a: str, b: str) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _parting(tokens: Tokens, messages: Messages, tools: list[Any] | None, prompt: str, text: str) -> int:
    """Where the turn starts when the generation prompt has text that the turn lacks, such as an opened `<think>`."""
    placeholder = tokens.render([*messages[:-1], {"role": "assistant", "content": "\N{SNOWMAN}"}], False, tools)
    start = _in_common(text, placeholder)
    if start < _in_common(text, prompt):
        raise InputError(f"the chat template changes earlier messages according to what message {len(messages)} says.")
    return start
