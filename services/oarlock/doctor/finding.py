"""What a check reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "error"]  # After an error, a job will not run.
    text: str
    fix: str = ""


def ok(text: str) -> Finding:
    return Finding("ok", text)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{0 if size >= 1e11 else 1 if size >= 1e9 else 2}f} GB"
