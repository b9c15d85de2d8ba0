"""The result of one `oarlock doctor` check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "error"]  # After an error, a job will not run.
    text: str
    fix: str = ""


def ok(text: str) -> Finding:
    return Finding("ok", text)
