"""Tokenizes an environment's feedback (observations) in multi-turn rollouts, in the same format as the prompt."""

import re
from collections.abc import Sequence

from oarlock.data.encoders import Encoded
from oarlock.data.messages import Messages, as_messages, as_tools
from oarlock.data.tokens import Tokens
from oarlock_common.chat import probes
from oarlock_common.chat.probes import ARGUMENT, FUNCTION, QUESTION, SAID, TOLD, Tools, tried
from oarlock_common.config.template import lookup
from oarlock_common.errors import InputError

_BEFORE_A_NAME = 12  # So many characters of a tool call, up to its function's name, find that name in a completion.


def new_prompt_ids(tokens: Tokens, row: Encoded, prompt: str | Messages, rendered: bool) -> list[int]:
    """Tokenizes a prompt that replaces the row's. In a chat, a text prompt replaces the last message's content."""
    if isinstance(prompt, str):
        if rendered or isinstance(row.context, str):
            return tokens.encode(prompt, rendered=rendered).ids
        prompt = [*row.context[:-1], {**row.context[-1], "content": prompt}]
    messages = as_messages(prompt)
    tools = as_tools(lookup(row.arguments, "tools"))
    tokens.chat.check_prompt(messages, tools)
    return tokens.encode(tokens.chat.render(messages, True, tools), rendered=True).ids


def feedback_ids(tokens: Tokens, row: Encoded, role: str, text: str, reply_ids: Sequence[int]) -> list[int]:
    """Returns the tokens that go between one completion and the next: the environment's feedback `text`.

    The feedback is tokenized as plain text, even if it spells a special token. In a chat, the result is what the
    template writes from the end of one assistant turn to the start of the next. Earlier turns are not rendered again,
    so a template that would rewrite them does not.
    """
    if isinstance(row.context, str):
        return tokens.encode_further(text, special=False)
    tools = as_tools(lookup(row.arguments, "tools"))
    name = _called_function(tokens, tools, reply_ids) if role == "tool" else None

    def after_turn(content: str) -> str:
        told = {"role": role, "content": content}
        chat = [QUESTION, probes.REPLY if name is None else probes.calling(name=name), told]
        rest = tokens.chat.render(chat, True, tools).partition(SAID if name is None else ARGUMENT)[2]
        if name is None:
            return rest
        end = tokens.chat.end_in(rest)  # What comes before it closes the made-up call.
        closed = tokens.chat.render(chat[:2], False, tools).partition(ARGUMENT)[2]
        if end and end[0] in closed and reply_ids[-1] in tokens.stop_ids:
            return rest[end.end() :]  # The model has ended its turn, though perhaps as a reply.
        return rest[end.start() :] if end else rest.removeprefix(closed)

    before, told, after = after_turn(TOLD).partition(TOLD)
    if not told:
        raise InputError(f"the chat template leaves out a message in the role `{role}`. Use the role `user`.")
    if tokens.has_special(text):
        parts = ((before, True), (text, False), (after, True))
        ids = [token for part, special in parts for token in tokens.encode_further(part, special)]
    else:
        ids = tokens.encode_further(after_turn(text), special=True)
    # The model has written the token that ends its turn, and whatever closes the turn before that token.
    closing = tokens.encode_further(before[: end.end()], special=True) if (end := tokens.chat.end_in(before)) else []
    wrote_it = closing and closing[-1] == reply_ids[-1] and ids[: len(closing)] == closing
    return ids[len(closing) :] if wrote_it else ids


def _called_function(tokens: Tokens, tools: Tools, reply_ids: Sequence[int]) -> str | None:
    """Returns the name of the last function that a completion calls, which some templates repeat with its result.

    It is None if the template writes no tool calls.
    """
    call = tried(tokens.chat.render, [QUESTION, probes.calling()], False, tools).partition(probes.ASKED)[2]
    if ARGUMENT not in call:
        return None
    before = call.partition(FUNCTION)[0][-_BEFORE_A_NAME:].lstrip()
    prompt = tried(tokens.chat.render, [QUESTION], True, tools)[-_BEFORE_A_NAME:]
    names = re.findall(rf"{re.escape(before)}([\w.-]+)", prompt + tokens.spell(reply_ids))
    return names[-1] if names else "unknown"
