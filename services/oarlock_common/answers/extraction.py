"""Finds a completion's final answer, for the rewards that compare it with a reference."""

import re
from typing import NamedTuple

_OPENING = r"<(?:think|thinking|reasoning)>|\[THINK\]|<\|channel>thought|<\|channel\|>analysis"
_OPENS = re.compile(_OPENING)
_ENDS_OPEN = re.compile(rf"(?:{_OPENING})\s*\Z")
_CLOSES = re.compile(r"</(?:think|thinking|reasoning)>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>")

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[ $,;]|\\[()]|\\quad|(?:\\text\{ ?)?(?:and|or)(?: ?\})?){1,12}")
_MOST_MARKERS = 32
_ANSWER_LINE = re.compile(
    r"(?:^|[.!] )[#*_ >-]{0,8}(?:(?:the|my|our|final|correct|so|thus|therefore),? ){0,4}answer[*_ ]{0,4}[:\uff1a]",
    re.IGNORECASE | re.MULTILINE,
)
_ANSWER_IS = re.compile(r"\banswer(?: is\b|[*_ ]{0,4}[:\uff1a])", re.IGNORECASE)
# What follows such words: a displayed formula, or else a line, perhaps in a code block.
_WHAT_FOLLOWS = re.compile(r"[\s*_:]*(?:```\w*\s+)?(?:(?:\$\$|\\\[)((?s:.){1,2000}?)(?:\$\$|\\\])|(.*))")
_SENTENCE_END = re.compile(r"(?<!\\)[.!]\**\s+(?=[A-Z])")
_LIST_ITEM = re.compile(r"\d{1,2}[.)] \W*[^\W\d]")
_STARTS_AS_FORMULA = re.compile(r"[$\\(\[]|[a-zA-Z] ?=")
_NAME = re.compile(r"[^\W\d]+\W*")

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
    *_, last = [None, *_ANSWER_IS.finditer(text)]
    if last and (said := _following(text, last.end())) and not re.search(r"\d", text[said[0] :]):
        return said[1]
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
    for box in list(_BOX.finditer(text))[: -_MOST_MARKERS - 1 : -1]:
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
    for line in list(_ANSWER_LINE.finditer(text))[: -_MOST_MARKERS - 1 : -1]:
        if said := _following(text, line.end()):
            return line.start(), said[1]
    return None


def _following(text: str, start: int) -> tuple[int, FinalAnswer] | None:
    """Returns the answer that begins at `start`, and where its line ends, or None if a sentence or a list begins."""
    found = _WHAT_FOLLOWS.match(text, start)
    assert found
    line = (found[1] or found[2]).strip()
    if _LIST_ITEM.match(line) and "\n" in text[start : found.start(2)]:
        return None
    line = _SENTENCE_END.split(line, 1)[0]
    starts_well = _STARTS_AS_NUMBER.match(line) or _STARTS_AS_FORMULA.match(line)
    is_a_name = _NAME.fullmatch(line) and not text[found.end() :].strip() and not _BOX.search(text)
    return (
        (found.end(), FinalAnswer(line, True)) if line and (starts_well or is_a_name or not has_words(line)) else None
    )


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
