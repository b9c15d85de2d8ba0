"""The report of a run of checks."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Result(NamedTuple):
    name: str
    status: str  # "passed", "skipped" or "FAILED"
    detail: str
    seconds: float


def summary(results: Sequence[Result]) -> str:
    counts = Counter(result.status for result in results)
    seconds = sum(result.seconds for result in results)
    return f"{counts['passed']} passed, {counts['FAILED']} failed and {counts['skipped']} skipped, in {seconds:.0f} s"


def markdown(results: Sequence[Result], small: bool) -> str:
    lines = ["# GPU check", "", f"{summary(results)}.", ""]
    if small:
        lines += ["Tiny models stood in for the named ones, so the times say nothing about those.", ""]
    lines += ["| Check | Result | Measurements | Seconds |", "|---|---|---|---|"]
    for name, status, detail, seconds in results:
        cell = " ".join(detail.split()).replace("|", r"\|")
        lines.append(f"| {name} | {status} | {cell} | {seconds:.0f} |")
    return "\n".join(lines) + "\n"
