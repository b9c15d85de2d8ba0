"""Tokenizes an environment's feedback (observations) in multi-turn rollouts, in the same format as the prompt."""

from collections.abc import Sequence

from oarlock.data.encoders import Encoded
from oarlock.data.messages import Messages, as_tools
from oarlock.data.tokens import Tokens
from oarlock_common.config.template import lookup
from oarlock_common.errors import InputError

_SAID = "OarlockReplyMark"
_TOLD = "OarlockFeedbackMark"


def new_prompt_ids(tokens: Tokens, row: Encoded, prompt: str | Messages, rendered: bool) -> list[int]:
    """Tokenizes a prompt that replaces the row's. In a chat, a text prompt replaces the last message's content."""
    if isinstance(prompt, str):
        if rendered or isinstance(row.context, str):
            return tokens.encode(prompt, rendered=rendered).ids
        prompt = [*row.context[:-1], {**row.context[-1], "content": prompt}]
    return tokens.encode(tokens.render(prompt, True, as_tools(lookup(row.arguments, "tools"))), rendered=True).ids


def feedback_ids(tokens: Tokens, row: Encoded, role: str, text: str, reply_ids: Sequence[int]) -> list[int]:
    """Returns the tokens that go between one completion and the next: the environment's feedback `text`.

    The feedback is tokenized as plain text, even if it spells a special token. In a chat, the result is what the
    template writes from the end of one assistant turn to the start of the next. Earlier turns are not rendered again,
    so a template that would rewrite them does not.
    """
    if isinstance(row.context, str):
        return tokens.encode_further(text, special=False)
    is_plain = not tokens.has_special(text)
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _SAID}]
    tools = as_tools(lookup(row.arguments, "tools"))

    def after_reply(content: str) -> str:
        return tokens.render([*chat, {"role": role, "content": content}], True, tools).partition(_SAID)[2]

    before, told, after = after_reply(_TOLD).partition(_TOLD)
    if not told:
        raise InputError(f"the chat template leaves out a message in the role `{role}`. Use the role `user`.")
    if is_plain:
        ids = tokens.encode_further(after_reply(text), special=True)
    else:
        parts = ((before, True), (text, False), (after, True))
        ids = [token for part, special in parts for token in tokens.encode_further(part, special)]
    # The model has written the token that ends its turn. Some templates put a space before that.
    lead = next((index for index, token in enumerate(ids) if tokens.spell(token).strip()), 0)
    return ids[lead + 1 :] if ids[lead] in tokens.stop_ids and ids[lead] == reply_ids[-1] else ids
