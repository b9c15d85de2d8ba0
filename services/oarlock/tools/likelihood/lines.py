"""Reads the input files of `oarlock likelihood`, which have a text or a score on each line."""

import math
from pathlib import Path
from typing import NamedTuple

from oarlock.jobs.text_files import read_text
from oarlock_common.errors import InputError


class Line(NamedTuple):
    id: str
    text: str


def read_lines(path: Path, with_ids: bool) -> list[Line]:
    """Returns a file's lines. With ids, each is `id text`, where the text may be empty; blank lines are skipped."""
    lines = text.removesuffix("\n").split("\n") if (text := read_text(path)) else []
    if not with_ids:
        return [Line("", line) for line in lines]
    return [
        Line(name, "".join(rest).strip()) for name, *rest in (line.split(None, 1) for line in lines if line.strip())
    ]


def by_id(lines: list[Line], path: Path) -> dict[str, str]:
    texts: dict[str, str] = {}
    for line in lines:
        if line.id in texts:
            raise InputError(
                f"{path} has the id {line.id!r} twice. Each line needs its own, such as utt1-1 and utt1-2."
            )
        texts[line.id] = line.text
    return texts


def read_scores(path: Path) -> dict[str, float]:
    scores = {}
    for name, text in by_id(read_lines(path, with_ids=True), path).items():
        try:
            scores[name] = float(text.removeprefix("tensor(").removesuffix(")"))  # As ESPnet writes them.
        except ValueError:
            scores[name] = math.nan
        if math.isnan(scores[name]):
            raise InputError(f"{path}: the score of {name!r} is {text!r:.40}. Each line should be an id and a number.")
    return scores
