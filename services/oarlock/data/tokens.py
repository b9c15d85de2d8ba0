"""The one place where text becomes token ids. Sampled ids are decoded for scoring, and never encoded again."""

import string
from collections.abc import Sequence

from oarlock.data.columns import Messages, lookup
from oarlock.data.rows import Row
from oarlock.models import ModelFolder
from oarlock_common.errors import InputError, describe
from oarlock_common.settings import DataSettings


class Tokens:
    def __init__(self, model: ModelFolder, data: DataSettings) -> None:
        from transformers import AutoTokenizer

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(model.path, trust_remote_code=False)
        except Exception as error:
            raise InputError(f"The tokenizer in {model.path} cannot be loaded: {describe(error)}") from None
        self._size = len(self._tokenizer)
        if self._size <= len(self._tokenizer.all_special_ids):  # What transformers makes of a folder with none.
            raise InputError(f"{model.path} has no tokenizer. Save the model's tokenizer there too.")
        self._data = data
        self._template = _parse_template(data.template or "{}")
        has_chat = bool(self._tokenizer.chat_template)
        self._chat = bool(data.system_prompt) or (has_chat and not data.template) if data.chat is None else data.chat
        if data.system_prompt and not self._chat:
            raise InputError("data.system_prompt needs the chat template. Remove it, or set data.chat to true.")
        self.stop_ids = sorted(model.stop_token_ids | ({self._tokenizer.eos_token_id} - {None}))

    def prompt_ids(self, prompt: str | Messages, row: Row) -> list[int]:
        if isinstance(prompt, str):
            prompt = "".join(text + _field(name, prompt, row) for text, name in self._template)
            if not self._chat:
                return self.text_ids(prompt)
            prompt = [{"role": "user", "content": prompt}]
        elif self._data.template:
            raise InputError("data.template applies to text prompts, but this one is a list of messages. Remove it.")
        # The template writes whatever special tokens the model expects, so the tokenizer must add none.
        return self._encode(self._render(prompt), add_special_tokens=False)

    def text_ids(self, text: str) -> list[int]:
        """Plain text, with the start token once if the model uses one, and no end token added."""
        bare, whole = self._encode(text, add_special_tokens=False), self._encode(text, add_special_tokens=True)
        start = [self._tokenizer.bos_token_id]
        return whole[:1] + bare if whole[:1] == start and bare[:1] != start else bare

    def decode(self, ids: Sequence[int]) -> str:
        """An output layer may have more rows than the tokenizer has tokens. Those spell nothing."""
        ids = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        return self._tokenizer.decode([token for token in ids if token < self._size], skip_special_tokens=True)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = ascii(text[error.start])
            raise InputError(f"the prompt has {half}, which is half of a character. Remove it.") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _render(self, messages: Messages) -> str:
        if not self._tokenizer.chat_template:
            raise InputError(
                "the model has no chat template. Use an instruct model, or text prompts with data.chat off."
            )
        if self._data.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._data.system_prompt}, *messages]
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self._data.chat_template_kwargs
            )
        except Exception as error:
            raise InputError(f"the model's chat template refused the messages: {describe(error)}") from None


def _parse_template(template: str) -> list[tuple[str, str | None]]:
    """Pairs of literal text and the field that follows it."""
    advice = "Use {} for the prompt, {name} for a column, and {{ and }} for literal braces."
    try:
        parts = [(text, name) for text, name, _, _ in string.Formatter().parse(template)]
    except ValueError as error:
        raise InputError(f"data.template: {error}. {advice}") from None
    names = [name for _, name in parts if name is not None]
    if not names:
        raise InputError(f"data.template has no place for the prompt. {advice}")
    if "" in names and (len(names) != len(set(names)) or "prompt" in names or "\\boxed{}" in template):
        raise InputError(
            f"data.template has a {{}} that would be replaced by the prompt, and seems not meant to. {advice}"
        )
    return parts


def _field(name: str | None, prompt: str, row: Row) -> str:
    if name is None:
        return ""
    value = prompt if name in ("", "prompt") else lookup(row, name)
    if value is None:
        raise InputError(f"data.template uses {{{name}}}, but the row has only {', '.join(row)}.")
    return str(value)
