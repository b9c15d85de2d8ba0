"""Turns a row into the token sequences of one kind of training."""

import json
from dataclasses import dataclass, field
from typing import Any

from oarlock.data.columns import Columns, lookup
from oarlock.data.conversations import trained_texts, without_end
from oarlock.data.messages import Messages, as_history, as_tools
from oarlock.data.rows import Row
from oarlock.data.template import Template
from oarlock.data.tokens import Tokenised, Tokens
from oarlock_common.errors import InputError
from oarlock_common.settings import JobSettings


class Dropped(Exception):
    """A sound row with nothing in it to train on."""

    def __init__(self, reason: str, detail: str) -> None:
        self.reason, self.detail = reason, detail


@dataclass(frozen=True)
class Encoded:
    sequences: list[Tokenised]  # For GRPO, just the prompt.
    cut: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)  # For a reward: `prompt`, `answer` and the other columns.
    context: str | Messages = ""  # For GRPO, the text or the messages that became the prompt.

    @property
    def arguments_json(self) -> str:
        return json.dumps(self.arguments, default=str, sort_keys=True)


class Encoder:
    def __init__(self, settings: JobSettings, tokens: Tokens) -> None:
        data = self._data = settings.data
        assert data.max_length
        self._tokens, self._max_length = tokens, data.max_length
        self._template = Template(data.template or "{}")
        self._chat = (
            bool(data.system_prompt) or (tokens.has_chat and not data.template) if data.chat is None else data.chat
        )
        if data.system_prompt and not self._chat:
            raise InputError("data.system_prompt needs the chat template. Remove it, or set data.chat to true.")
        self.encode = {"grpo": self._prompt, "sft": self._demonstration, "pretrain": self._document}[settings.kind]

    def _prompt(self, row: Row, layout: Columns) -> Encoded:
        prompt, answer = layout.prompt(row, self._template.names), layout.answer(row)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":  # That is an answer, not part of the prompt.
            prompt, answer = prompt[:-1], prompt[-1]["content"] if answer is None else answer
        context = self._context(prompt, row, layout)
        if isinstance(context, str):
            sequence = self._tokens.encode(context)
        else:
            sequence = self._tokens.encode(
                self._tokens.render(context, True, as_tools(lookup(row, "tools"))), rendered=True
            )
        if len(sequence.ids) >= self._max_length:
            raise self._too_long(len(sequence.ids), "prompt too long")
        arguments = {**row, "prompt": prompt, **({} if answer is None else {"answer": answer})}
        return Encoded([sequence], arguments=arguments, context=context)

    def _demonstration(self, row: Row, layout: Columns) -> Encoded:
        tokens, prompt = self._tokens, layout.prompt(row, self._template.names)
        response = layout.response(row, prompt)
        if isinstance(response, list) and response[0]["role"] in ("system", "user"):
            prompt, response = response, None  # It is the whole conversation, and repeats the prompt.
        context = self._context(prompt, row, layout)
        if isinstance(context, str):
            if not isinstance(response, str):
                raise InputError(
                    f"`{layout.second}` holds messages, which need the chat template. Set data.chat to true."
                )
            answer = without_end(tokens, response)
            text = context + answer + tokens.end_token()
            return self._fitted([tokens.encode(text, [(len(context), len(text))])] if answer.strip() else [])
        # With a column for the response, assistant turns inside the prompt are only context.
        first = 0 if response is None or isinstance(prompt, str) else len(context)
        reply = [{"role": "assistant", "content": response}] if isinstance(response, str) else response or []
        messages = [
            {**message, "content": without_end(tokens, message["content"])}
            if message["role"] == "assistant"
            else message
            for message in context + reply
        ]
        texts = trained_texts(tokens, messages, first, as_tools(lookup(row, "tools")))
        return self._fitted([tokens.encode(text, spans, rendered=True) for text, spans in texts])

    def _document(self, row: Row, layout: Columns) -> Encoded:
        """A long one is split. Its parts overlap by one token, so that every token but the first is trained once."""
        text = without_end(self._tokens, layout.text(row))
        if not text.strip():
            raise Dropped("empty text", "has no text")
        ids = self._tokens.encode(text + self._tokens.end_token()).ids
        parts = [ids[start : start + self._max_length] for start in range(0, len(ids) - 1, self._max_length - 1)]
        return Encoded([Tokenised(part, [False] + [True] * (len(part) - 1)) for part in parts])

    def _context(self, prompt: str | Messages, row: Row, layout: Columns) -> str | Messages:
        """Plain text, or messages for the chat template."""
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise Dropped("empty prompt", f"has an empty `{layout.first}`")
        if isinstance(prompt, str):
            prompt = self._template.fill(prompt, layout.first, row)
            if not self._chat:
                return prompt
            prompt = [*as_history(lookup(row, "history")), {"role": "user", "content": prompt}]
        elif self._data.template:
            raise InputError("data.template applies to text prompts, but this one is a list of messages. Remove it.")
        own = lookup(row, "system")
        system = own if isinstance(own, str) and own.strip() else self._data.system_prompt
        return [{"role": "system", "content": system}, *prompt] if system and prompt[0]["role"] != "system" else prompt

    def _fitted(self, sequences: list[Tokenised]) -> Encoded:
        """A cut answer gets no end token, which would teach the model to stop in mid-sentence."""
        if not sequences:
            raise Dropped("empty response", "has no response to train on")
        limit = self._max_length
        cut = any(any(sequence.trained[limit:]) for sequence in sequences)
        kept = [Tokenised(s.ids[:limit], s.trained[:limit]) for s in sequences if any(s.trained[:limit])]
        if cut and (self._data.overlong != "cut" or not kept):
            raise self._too_long(max(len(s.ids) for s in sequences), "too long" if kept else "prompt too long")
        return Encoded(kept, cut)

    def _too_long(self, length: int, reason: str) -> Exception:
        detail = f"has {length} tokens, and data.max_length is {self._max_length}"
        if self._data.overlong == "error":
            return InputError(f"it {detail}. Raise that, or change data.overlong.")
        return Dropped(reason, detail)
