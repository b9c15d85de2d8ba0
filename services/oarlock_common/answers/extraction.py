"""Finds a completion's final answer, for the rewards that compare it with a reference."""

import re
from typing import NamedTuple

_OPENING = r"<think(?:ing)?>|\[THINK\]|<\|channel>thought|<\|channel\|>analysis"
_OPENS = re.compile(_OPENING)
_ENDS_OPEN = re.compile(rf"(?:{_OPENING})\s*\Z")
_CLOSES = re.compile(r"</think(?:ing)?>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>")

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[ $,;]|\\[()]|\\quad|(?:\\text\{ ?)?(?:and|or)(?: ?\})?){1,12}")
_MOST_BOXES = 32
_ANSWER_LINE = re.compile(r"\banswer[*_ ]{0,4}[:\uff1a](?:[*_]{2})?\s*(\S.*)", re.IGNORECASE)
_ANSWER_IS = re.compile(r"\banswer is\b[*_: ]*(\S.*?)(?:\.\s|$)", re.IGNORECASE | re.MULTILINE)

_HASHES = re.compile(r"#{4,}([^#]*)")
# What may stand between a marker and its answer. After anything else, it is a Markdown heading: "#### Day 2".
_LEAD_IN = re.compile(r"[\s*_`:=]*(?:(?:the|final|answer|result|total|is)\b[\s*_`:=]*)*", re.IGNORECASE)
_NUMBERED_HEADING = re.compile(r"[\s*]*\d{1,2}\**[.):]([* \t]+[^\W\d][^\n]*)\n\s*\S")
# A heading's title does not begin so, and a remark on the answer does: "#### 5. That is the total."
_REMARK = re.compile(r"(?:that|this|it|so|he|she|they|there|therefore|thus|i)\b", re.IGNORECASE)
_STARTS_AS_NUMBER = re.compile(r"[-\u2212\u2013(\\$€£. ]{0,6}\d")
_LATEX_WORDS = re.compile(r"\\(?:text|mathrm|mbox|begin|end)[a-z]*\{[^{}]*\}|\\[A-Za-z]+")
WORD = re.compile(r"[^\W\d_]{3,}")


class FinalAnswer(NamedTuple):
    text: str
    is_marked: bool  # If not, `text` is all that follows the reasoning, and the answer is somewhere in it.
    is_boxed: bool = False


def opens_reasoning(prompt: str) -> bool:
    """Returns whether a prompt ends by opening the model's reasoning."""
    return bool(_ENDS_OPEN.search(prompt))


def after_reasoning(text: str, opened: bool = False) -> str:
    """Returns what follows a completion's reasoning, which is "" if that is unfinished.

    `opened` says that the prompt has begun the reasoning.
    """
    *reasoning, rest = _CLOSES.split(text)
    return "" if _OPENS.search(rest) or (opened and not reasoning) else rest


def final_answer(completion: str) -> FinalAnswer:
    """Returns the last marked answer after the reasoning: boxed, on an `Answer:` line or after `####`.

    If there are answer tags, only their content counts.
    """
    text = after_reasoning(completion)
    _, tag, tagged = text.rpartition("<answer>")
    text = tagged.partition("</answer>")[0] if tag else text
    if marked := [found for find in (_boxed, _on_answer_line, _after_hashes) if (found := find(text))]:
        return max(marked)[1]
    if said := _ANSWER_IS.findall(text):
        return FinalAnswer(said[-1].strip(), True)
    return FinalAnswer(text.strip(), bool(tag) and not has_words(text))


def has_words(text: str) -> bool:
    """Returns whether a text has words outside its LaTeX."""
    return bool(WORD.search(_LATEX_WORDS.sub("", text)))


def closing_brace(text: str, start: int) -> int | None:
    """Returns the index of the brace that closes the group whose content begins at `start`."""
    depth = 1
    for found in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if not depth:
            return found.start()
    return None


def _boxed(text: str) -> tuple[int, FinalAnswer] | None:
    """Returns the last box, and where it ends. Boxes that are listed together are one answer of several parts."""
    parts: list[str] = []
    last = following = 0
    for box in list(_BOX.finditer(text))[: -_MOST_BOXES - 1 : -1]:
        end = closing_brace(text, box.end())
        if parts and not (end and _BETWEEN_BOXES.fullmatch(text, end + 1, following)):
            break
        if end is None:  # It was truncated.
            return len(text), FinalAnswer("", True, True)
        parts.insert(0, text[box.end() : end].strip())
        last = last or end
        following = box.start()
    return (last, FinalAnswer(", ".join(dict.fromkeys(parts)), True, True)) if parts else None


def _on_answer_line(text: str) -> tuple[int, FinalAnswer] | None:
    *_, last = [None, *_ANSWER_LINE.finditer(text)]
    if not last:
        return None
    line = last[1].strip()
    if line in ("$$", "\\["):  # It is a displayed formula.
        line = re.split(r"\$\$|\\\]", text[last.end() :], maxsplit=1)[0].strip()
    return last.start(), FinalAnswer(line, True)


def _after_hashes(text: str) -> tuple[int, FinalAnswer] | None:
    for found in reversed(list(_HASHES.finditer(text))):
        if (heading := _NUMBERED_HEADING.match(found[1])) and not _REMARK.match(heading[1].lstrip("* \t")):
            continue
        lead_in = _LEAD_IN.match(found[1])
        line, _, below = found[1][lead_in.end() if lead_in else 0 :].partition("\n")
        is_last_line = not below.strip() and found.end() == len(text)
        if _STARTS_AS_NUMBER.match(line) or (is_last_line and line.strip() and not has_words(line)):
            return found.start(), FinalAnswer(line.strip(), True)
    return None
