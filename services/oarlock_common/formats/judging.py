"""The input format of a reward model or a PRM. Training and serving share it, so that the two cannot differ."""

import bisect
import re
from collections.abc import Sequence
from typing import Any, Self

from pydantic import ConfigDict, Field

from oarlock_common.config.objective_settings import PrmSettings
from oarlock_common.config.section import Section
from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import InputError

FORMAT_KEY = "oarlock"  # In an exported model's config.json.

Steps = tuple[list[int], list[int]]  # Token ids, and the position at which each step is scored.


class JudgeFormat(Section):
    """The data settings that a reward model was trained with, stored in its exported config."""

    model_config = ConfigDict(extra="ignore")

    format: int = 1  # From 2 on, a chat is written by `ChatTemplate.whole`, and not by the template alone.
    chat: bool | None = None
    template: str | None = None
    system_prompt: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default={})
    prm: PrmSettings | None = None

    @classmethod
    def of(cls, settings: JobSettings) -> Self:
        return cls(format=2, **settings.data.model_dump(), prm=settings.prm if settings.kind == "prm" else None)

    def is_chat(self, has_template: bool) -> bool:
        """Whether a plain-text prompt is sent as a user message, through the chat template."""
        return bool(self.system_prompt) or (has_template and not self.template) if self.chat is None else self.chat


def _start(tokenizer: Any) -> list[int]:
    return [tokenizer.bos_token_id] if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else []


def separated_steps(tokenizer: Any, prompt: str, steps: Sequence[str], separator: str) -> Steps:
    """Tokenizes PRM steps in TRL's layout: each part alone, with a step scored at the end of its separator."""
    head, end, *bodies = tokenizer([prompt, separator, *steps], add_special_tokens=False, verbose=False)["input_ids"]
    ids = _start(tokenizer) + head
    places = []
    for body in bodies:
        ids += body + end
        places.append(len(ids) - 1)
    return ids, places


def marked_steps(tokenizer: Any, text: str, placeholder: str) -> Steps:
    """Tokenizes PRM steps in OpenRLHF's layout: a step is scored at the last token of its placeholder."""
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    lead = _start(tokenizer)
    starts = [start for start, _ in found["offset_mapping"]]
    ends = (match.end() for match in re.finditer(re.escape(placeholder), text))
    return lead + found["input_ids"], [len(lead) + bisect.bisect_left(starts, end) - 1 for end in ends]


def reward_token_ids(tokenizer: Any, prm: PrmSettings) -> list[int]:
    """Returns the ids of a PRM's good-step and bad-step tokens."""
    found = [tokenizer.encode(text, add_special_tokens=False) for text in prm.reward_tokens]
    if any(len(ids) != 1 for ids in found) or found[0] == found[1]:
        raise InputError(f"prm.reward_tokens must be two different single tokens, and {prm.reward_tokens} are not.")
    return [ids[0] for ids in found]
