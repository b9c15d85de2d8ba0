"""Every chat template that TRL ships, on random chats: each is trained rightly, or refused with its cause."""

import os
import random
import re

import pytest

from oarlock.data.conversations import Conversation
from oarlock.data.messages import as_messages
from oarlock_common.chat.template import ChatTemplate
from oarlock_common.errors import InputError
from tests.support import chats
from tests.support.models import build_tokenizer

CHATS = int(os.environ.get("TEST_CHATS", 5))  # For each template.
REFUSALS = r"leaves out message \d+'s|refused the messages|at message \d+, "
# These write every kind of message that is drawn.
NEVER_REFUSE = re.compile(r"qwen2_5\.|qwen3|glm|nemotron|laguna|inkling|mistral_(large|medium)")


@pytest.mark.slow
@pytest.mark.parametrize("path", chats.TEMPLATES, ids=lambda path: path.stem)
def test_random_chats(path):
    tokenizer = build_tokenizer(source := path.read_text())
    tokenizer.add_tokens(chats.control_tokens(source), special_tokens=True)
    template = ChatTemplate(tokenizer, {}, ["</s>"])  # As a base model's files list only the tokenizer's end token.

    def render(messages, prompt, tools):
        try:
            return tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=prompt, tokenize=False)
        except Exception:
            return ""

    for number in range(CHATS):
        drawn = random.Random(f"{path.stem} {number}")
        chat, tools = chats.draw_chat(drawn, 9 if number == 0 else drawn.choice([1, 2]), plain=number == 0)
        conversation = Conversation(template, as_messages(chat), 0, tools)
        try:
            omitted = conversation.check()
            texts = list(conversation.texts())
        except InputError as error:
            assert number and re.search(REFUSALS, str(error)) and not NEVER_REFUSE.match(path.name), (chat, error)
        else:
            chats.assert_trained_rightly(render, chats.ends_of(path), chat, tools, texts, omitted)
