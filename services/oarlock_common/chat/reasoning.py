"""A turn's reasoning: where a chat template reads it, and how it joins a prompt that opens or closes it."""

import re
from dataclasses import dataclass
from typing import Self

from oarlock_common.chat import probes
from oarlock_common.chat.probes import QUESTION, REPLY, SAID, THOUGHT, TOOLS, Message, Render, tried

FIELDS = ("reasoning_content", "reasoning", "thinking")
OPEN = "<think>"
CLOSE = "</think>"
_TAG = r"(?:<[^<>\s]+>|\[/?[A-Z_]+\])"


def field_reasoning(message: Message) -> str:
    return next((text for name in FIELDS if isinstance(text := message.get(name), str) and text.strip()), "")


def inline_reasoning(content: str) -> tuple[str, str]:
    """Splits a turn's content after its reasoning's closing tag. The first part is "" if it has no reasoning."""
    head, closed, rest = content.rpartition(CLOSE)
    is_reasoning = head.lstrip().startswith(OPEN) or OPEN not in head  # Or the words merely mention the tags.
    return (head + closed, rest) if is_reasoning else ("", content)


def _words(block: str) -> str:
    return block.lstrip().removeprefix(OPEN).removesuffix(CLOSE).strip("\n")


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str = f"{OPEN}\n"
    closing: str = f"\n{CLOSE}\n\n"
    field: str = ""  # The field of a message that the template writes as reasoning.
    inline: bool = False  # The template takes reasoning in the content, between think tags.
    is_block: bool = True  # Reasoning comes first in a turn, between two tags, and not as a message of its own.

    @classmethod
    def of(cls, render: Render, source: str) -> Self:
        """Returns the format of the template whose text is `source`."""
        prompt = tried(render, [QUESTION], True)
        for turn, tools in ((REPLY, None), (probes.calling(), TOOLS)):  # Some write it only beside a call.
            for field in FIELDS:
                text = tried(render, [QUESTION, turn | {field: THOUGHT}], False, tools).partition(probes.ASKED)[2]
                if found := re.search(rf"({_TAG}[^<>]*){THOUGHT}(\s*{_TAG}\s*)", text):
                    tagged = tried(render, [QUESTION, REPLY | {"content": f"{OPEN}{THOUGHT}{CLOSE}{SAID}"}])
                    tagged = tagged.partition(probes.ASKED)[2]
                    inline = CLOSE in found[2] and THOUGHT in tagged and tagged.count(CLOSE) == 1
                    is_block = prompt.partition(probes.ASKED)[2].startswith(text[: found.start()].rstrip())
                    return cls(found[1], found[2], field, inline, is_block)
        unwritten = prompt.removeprefix(probes.shared_start(prompt, tried(render, [QUESTION, REPLY])))
        if CLOSE not in source and (empty := re.fullmatch(rf"({_TAG}[^<>]*)({_TAG}\s*)", unwritten)):
            # Its prompt turns reasoning off with an empty block. It reads no field, so reasoning put there is left out.
            return cls(empty[1], f"\n{empty[2]}", FIELDS[0])
        return cls(inline=(OPEN in source or CLOSE in source) and not prompt.rstrip().endswith(CLOSE))

    def placed(self, message: Message) -> Message:
        """Returns an assistant's message with its reasoning where the template reads it, if there is such a place."""
        thought = field_reasoning(message)
        block, rest = inline_reasoning(message["content"])
        others = {name: value for name, value in message.items() if name not in FIELDS}
        if self.field and thought:
            return others | {self.field: thought}
        if self.field and block and not self.inline:
            return others | {self.field: _words(block), "content": rest.lstrip("\n")}
        if self.inline and thought and not block:
            return others | {"content": f"{self.opening}{thought}{self.closing}{rest}"}
        return message

    def opens(self, prompt: str) -> bool:
        return self.is_block and prompt.rstrip().endswith(self.opening.strip())

    def closes(self, prompt: str) -> bool:
        return self.is_block and prompt.rstrip().endswith(self.closing.strip())

    def joined(self, prompt: str, unwritten: str, turn: str, message: Message) -> tuple[str, str]:
        """Returns the prompt for an assistant's message, and the text that follows it with whole reasoning tags.

        `turn` is the message as the template writes it, from where that parts from the generation prompt. `unwritten`
        is the rest of the generation prompt.
        """
        if not self.is_block:
            return prompt, turn
        opening = self.opening.strip()
        closing = self.closing.strip()
        head, closed, answer = turn.partition(closing)
        content = message["content"].strip()
        if (
            not (self._block(message) or content.startswith((OPEN, CLOSE)))
            and content
            and head.lstrip().startswith(content.partition(closing)[0])
        ):
            closed = ""  # The turn begins with its words, which merely mention the tag.
        has_reasoning = bool(closed and head.strip().removeprefix(opening).strip())
        if self.closes(prompt):
            if has_reasoning and closing in unwritten:  # The model would be prompted to reason for such a turn.
                return prompt.removesuffix(unwritten), turn
            repeats = closed and (closing in unwritten or head.lstrip().startswith(opening))
            return prompt, answer.lstrip("\n") if repeats else turn
        if not has_reasoning and (block := self._block(message)):  # The template has taken it out.
            turn = block + (answer if closed else turn)
        elif not closed and self.opens(prompt):
            return prompt, closing + "\n\n" * prompt.endswith("\n") + turn
        if self.opens(prompt) and turn.lstrip().startswith(opening):
            turn = turn.lstrip().removeprefix(opening).lstrip()
        return prompt, turn

    def _block(self, message: Message) -> str:
        message = self.placed(message)
        if self.field and (thought := field_reasoning(message)):
            return f"{self.opening}{thought}{self.closing}"
        block, _ = inline_reasoning(message["content"])
        if not _words(block).strip():
            return ""
        return block if OPEN in block else self.opening + block
