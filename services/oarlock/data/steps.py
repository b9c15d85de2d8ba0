"""The encoder for process reward model (PRM) data: reasoning steps, with a label for each."""

from typing import Any

from oarlock.data.columns import PROMPT_KEYS, Columns, find, require, value_of
from oarlock.data.encoders import Dropped, Encoded, Encoder
from oarlock.data.messages import parsed
from oarlock.data.rows import Row
from oarlock.data.tokens import Labeled, Tokenized, Tokens, check_text
from oarlock_common.config.settings import JobSettings
from oarlock_common.config.template import lookup
from oarlock_common.errors import InputError
from oarlock_common.formats import judging

_LABEL_KEYS = ("labels", "label", "value")
_WORDS = {"true": 1.0, "false": 0.0}


class StepsEncoder(Encoder):
    def __init__(self, settings: JobSettings, tokens: Tokens) -> None:
        super().__init__(settings, tokens)
        self._prm = settings.prm
        if settings.data.system_prompt or settings.data.chat:
            raise InputError("A PRM reads plain text. Remove data.system_prompt and data.chat.")
        if self._prm.placeholder:
            judging.reward_token_ids(tokens.tokenizer, self._prm)

    def detect(self, row: Row) -> Columns:
        data = self._data
        lists = tuple(key for key in _LABEL_KEYS if isinstance(parsed(lookup(row, key)), list))
        prompt = require(row, data.prompt_key, PROMPT_KEYS, "data.prompt_key")
        labels = require(row, data.label_key, (*lists, *_LABEL_KEYS), "data.label_key")
        if self._prm.placeholder:
            return Columns(prompt, None, "", labels)
        if not (steps := find(row, (data.response_key,) if data.response_key else ("completions", "steps"))):
            raise InputError(
                f"there is no `{data.response_key or 'completions'}`, a list of steps. Set data.response_key, or if "
                f"the steps are marked in `{prompt}`, prm.placeholder."
            )
        return Columns(prompt, steps, "data.response_key", labels)

    def encode(self, row: Row, layout: Columns) -> Encoded:
        prompt = layout.prompt(row, self._template.names)
        tokenizer = self._tokens.tokenizer
        if not isinstance(prompt, str):
            raise InputError(f"`{layout.first}` should be text, since a PRM reads no chats.")
        check_text(prompt := self._template.fill(prompt, layout.first, row))
        if self._prm.placeholder:
            ids, places = judging.marked_steps(tokenizer, prompt, self._prm.placeholder)
        else:
            steps = _as_list(row, layout.second or "", "data.response_key")
            if not all(isinstance(step, str) for step in steps):
                raise InputError(f"each step in `{layout.second}` should be text; got {steps!r:.80}.")
            check_text("".join(steps))
            ids, places = judging.separated_steps(tokenizer, prompt, steps, self._prm.separator)
        labels = [self._label(each) for each in _as_list(row, layout.third, "data.label_key")]
        if len(labels) != len(places):
            raise InputError(f"it has {len(places)} step(s) and {len(labels)} label(s). Each step needs one.")
        if not places:
            raise Dropped("no steps", "has no steps")
        kept = [place for place in places if place < self._max_length]
        if (cut := kept != places) and (self._data.overlong != "cut" or not kept):
            raise self._too_long([Tokenized(ids, [])], "too long")
        trained = [place in kept for place in range(kept[-1] + 1)]
        return Encoded([Labeled(ids[: len(trained)], trained, in_place=True, labels=labels[: len(kept)])], cut)

    def _label(self, given: Any) -> float:
        """Converts a step's label to the probability that the step is good."""
        good, bad = (token.strip() for token in self._prm.reward_tokens)
        value = (_WORDS | {good: 1.0, bad: 0.0}).get(given.strip()) if isinstance(given, str) else given
        if not isinstance(value, int | float) or not 0 <= value <= 1:
            raise InputError(
                f"a label is {given!r:.40}. It should be true or false, a number from 0 to 1, or one of "
                f"prm.reward_tokens ({good} or {bad})."
            )
        return float(value)


def _as_list(row: Row, key: str, setting: str) -> list[Any]:
    if not isinstance(value := parsed(value_of(row, key, setting)) or [], list):
        raise InputError(f"`{key}` should be a list, with an entry for each step; got {value!r:.80}.")
    return value
