"""Rule-based rewards on a completion's text: exact match, regex and format."""

import re
import unicodedata
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from oarlock_reward.samples import Sample
from oarlock_reward.scorers.base import BuiltIn


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    return pattern


Pattern = Annotated[str, AfterValidator(_compiles)]


class Exact(BuiltIn):
    """Exact match: 1 if the completion equals the row's answer, or one of a list of them, whitespace aside."""

    needs_answer = True
    ignore_case: bool = False
    pattern: Pattern | None = None  # Compare only the pattern's last match, or that match's first group.

    def score(self, sample: Sample) -> float:
        said: str | None = sample.completion
        if self.pattern:
            found = max(re.finditer(self.pattern, sample.completion, re.DOTALL), key=re.Match.start, default=None)
            said = found[min(1, found.re.groups)] if found else None
        answers = sample.answer if isinstance(sample.answer, list) else [sample.answer]
        if not answers or not all(isinstance(answer, str | int | float) for answer in answers):
            raise ValueError(f"the row's answer is not text, or a list of texts: {sample.answer!r:.80}")
        return float(said is not None and self._plain(said) in (self._plain(str(answer)) for answer in answers))

    def _plain(self, text: str) -> str:
        text = " ".join(unicodedata.normalize("NFC", text).split())
        return text.casefold() if self.ignore_case else text


class Regex(BuiltIn):
    pattern: Pattern
    whole: bool = False  # The pattern must match the whole completion, apart from whitespace at its ends.

    def score(self, sample: Sample) -> float:
        if self.whole:
            return float(bool(re.fullmatch(self.pattern, sample.completion.strip(), re.DOTALL)))
        return float(bool(re.search(self.pattern, sample.completion, re.DOTALL)))


class Format(BuiltIn):
    """Format reward: 1 if each tag opens and closes once, in order, with only whitespace outside the tags."""

    tags: Annotated[list[str], BeforeValidator(lambda v: v.split(",") if isinstance(v, str) else v)] = Field(
        default=["think", "answer"], min_length=1
    )
    opened: bool = False  # The prompt already has the first opening tag.
    free_text: bool = False  # Allow text outside the tags.

    def score(self, sample: Sample) -> float:
        marks = [mark for tag in self.tags for mark in (f"<{tag.strip()}>", f"</{tag.strip()}>")]
        text = marks[0] * self.opened + sample.completion
        pieces = re.split(f"({'|'.join(map(re.escape, marks))})", text)
        return float(pieces[1::2] == marks and (self.free_text or not "".join(pieces[::4]).strip()))
