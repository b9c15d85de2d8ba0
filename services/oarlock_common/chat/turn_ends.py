"""Finds the tokens with which a model ends its turn. A base model's files often do not list them as end tokens."""

import re
from collections.abc import Collection
from typing import NamedTuple

from oarlock_common.chat import probes
from oarlock_common.chat.probes import ARGUMENT, QUESTION, REPLY, RESULT, SAID, TOLD, TOOLS, Render, tried


class TurnEnds(NamedTuple):
    """Each is "" if the template has no token for it."""

    reply: str
    call: str  # Also "" if a turn of tool calls ends in a listed token, or as a reply does.


def find_turn_ends(render: Render, special: Collection[str], listed: Collection[str]) -> TurnEnds:
    """Returns a template's turn ends, among the `special` tokens and the end tokens that the model's files list."""
    token = re.compile("|".join(map(re.escape, sorted({*special, *listed}, key=len, reverse=True))) or "(?!)")

    def first_of(text: str) -> str:
        return found[0] if (found := token.match(text.lstrip())) else ""

    last = tried(render, [QUESTION, REPLY]).partition(SAID)[2]
    followed = tried(render, [QUESTION, REPLY, QUESTION], True).partition(SAID)[2].partition(probes.ASKED)[0]
    ends_in_next_role = not last.strip()
    if ends_in_next_role:
        reply = first_of(followed)
    else:
        # What only the last turn has ends the whole text, unless the two share no token.
        shared = list(token.finditer(probes.shared_start(last, followed))) or list(token.finditer(last))
        closing = [each[0] for each in shared if not last[each.end() : each.end() + 1].isalpha()]  # Not a role's start.
        reply = next((each for each in closing if each in listed), "") or _last_of_run(closing, last)

    # With two calls where possible, since a token that ends each call does not end the turn.
    calls = [QUESTION, probes.calling(2 if tried(render, [QUESTION, probes.calling(2)], False, TOOLS) else 1)]
    written = tried(render, calls, False, TOOLS).partition(ARGUMENT)[2]
    tail = written.rpartition(ARGUMENT)[2]
    tokens = token.findall(tail)
    if not written or {reply, *listed} & set(tokens):
        return TurnEnds(reply, "")
    if ends_in_next_role:
        answered = tried(render, [*calls, RESULT], True, TOOLS).partition(TOLD)[0].rpartition(ARGUMENT)[2]
        return TurnEnds(reply, first_of(answered.removeprefix(tail)))
    ends_turn = tokens and tail.rstrip().endswith(tokens[-1]) and written.count(tokens[-1]) == 1
    return TurnEnds(reply, tokens[-1] if ends_turn else "")


def _last_of_run(tokens: list[str], text: str) -> str:
    """Returns the last of the tokens that follow the first in `text` with nothing between them."""
    count = max((n for n in range(1, len(tokens) + 1) if "".join(tokens[:n]) in text), default=0)
    return tokens[count - 1] if count else ""
