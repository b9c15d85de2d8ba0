"""Lays a conversation's assistant turns out as texts with loss masks, each turn after the prompt that it would get."""

import itertools
from collections.abc import Iterator

from oarlock.data.tokens import Span, Tokens
from oarlock_common.chat.probes import Messages, Tools
from oarlock_common.chat.reasoning import field_reasoning
from oarlock_common.chat.template import ChatTemplate, Turn

TrainedText = tuple[str, list[Span]]
_FEW_TURNS = 8  # For so few, rendering the chat up to each is as quick as anything.


class Conversation:
    """A chat whose assistant turns from index `first` on are trained."""

    def __init__(self, template: ChatTemplate, messages: Messages, first: int, tools: Tools) -> None:
        self._template = template
        self._messages = messages
        self._tools = tools
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        self._opening = messages[: replies[0]] if replies else messages
        self._reply_before = dict(zip(replies, replies[:1] + replies, strict=False))
        self._trained = [index for index in replies if index >= max(first, 1) and _is_trained(messages, index)]

    def check(self) -> set[str]:
        """Returns what the template leaves out on purpose, and raises InputError if it loses anything else."""
        if not self._trained:
            return set()
        omitted = self._template.check_prompt(self._messages[: self._trained[-1]], self._tools, set(self._trained))
        for index in self._trained:
            omitted |= self._template.check_turn(self._excerpt(self._reply_before[index], index), self._tools, index)
        return omitted

    def texts(self) -> Iterator[TrainedText]:
        """Yields texts with the spans of their trained turns.

        Turns share a text for as long as each leaves the earlier ones as they were. A template that rewrites history,
        as Qwen3's drops old reasoning, gives several.
        """
        if len(self._trained) <= _FEW_TURNS:
            yield from self._turn_by_turn(self._trained)
            return
        for indices, expected, spans in self._runs_by_excerpts():
            if (turn := self._turn(indices[-1])).text.endswith(expected):
                shift = len(turn.text) - len(expected)
                if len(indices) == 1 or _through_end(self._turn(indices[0])) == turn.text[: shift + spans[0][1]]:
                    yield turn.text, [(start + shift, end + shift) for start, end in spans]
                    continue
            yield from self._turn_by_turn(indices)

    def _turn_by_turn(self, indices: list[int]) -> Iterator[TrainedText]:
        text = ""
        spans: list[Span] = []
        for turn in map(self._turn, indices):
            if spans and not turn.text.startswith(text[: spans[-1][1]]):
                yield text, spans
                spans = []
            text = turn.text
            spans.append((len(turn.prompt), len(_through_end(turn))))
        if spans:
            yield text, spans

    def _runs_by_excerpts(self) -> list[tuple[list[int], str, list[Span]]]:
        """Returns runs of turns that seem to share a text: their indices, that text from the first on, and their spans.

        Each turn is rendered only with the one before it, so the cost is linear in the chat's length.
        """
        runs: list[tuple[list[int], list[str], list[Span]]] = []
        for before, index in itertools.pairwise([0, *self._trained]):
            start = before or self._reply_before[index]
            turn = self._template.turn(self._excerpt(start, index), self._tools)
            earlier = before and _through_end(self._template.turn(self._excerpt(before, before), self._tools))
            if earlier and turn.prompt.startswith(earlier):
                indices, parts, spans = runs[-1]
                parts[-1] = turn.prompt[len(earlier) :]
                begin = spans[-1][1] + len(parts[-1])
            else:
                runs.append(([], [], []))
                indices, parts, spans = runs[-1]
                begin = 0
            indices.append(index)
            parts += [turn.said, turn.after]
            spans.append((begin, begin + len(turn.said)))
        return [(indices, "".join(parts), spans) for indices, parts, spans in runs]

    def _excerpt(self, start: int, last: int) -> Messages:
        """Returns the messages before the first assistant's turn, followed by those from `start` to `last`."""
        return self._opening + self._messages[start : last + 1]

    def _turn(self, index: int) -> Turn:
        excerpt = self._excerpt(self._reply_before[index], index)
        return self._template.turn(self._messages[: index + 1], self._tools, excerpt)


def _is_trained(messages: Messages, index: int) -> bool:
    message = messages[index]
    says_something = message["content"].strip() or message.get("tool_calls") or field_reasoning(message)
    return bool(says_something) and message.get("weight") != 0


def _through_end(turn: Turn) -> str:
    return turn.prompt + turn.said


def without_end(tokens: Tokens, text: str) -> str:
    """Strips trailing end tokens from the text, so that a response does not end up with two."""
    while marker := next((marker for marker in tokens.end_markers if text.rstrip().endswith(marker)), None):
        text = text.rstrip().removesuffix(marker)
    return text
