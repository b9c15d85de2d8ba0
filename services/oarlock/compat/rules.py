"""What a table can say of a peer's flag, and the ways to read its value."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# Raises ValueError, in words that say what it takes.
Reader = Callable[[Any], Any]


def text(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        raise ValueError("one value")
    return str(value)


def number(value: Any) -> float:
    try:
        if math.isfinite(found := float(text(value))):
            return int(found) if found.is_integer() else found
    except ValueError:
        pass
    raise ValueError("a number")


def whole(value: Any) -> int:
    if not isinstance(found := number(value), int):
        raise ValueError("a whole number")
    return found


def count(value: Any) -> int:
    if (found := whole(value)) < 1:
        raise ValueError("a whole number above 0")
    return found


def limit(value: Any) -> int | None:
    """-1 is none."""
    return found if (found := whole(value)) > 0 else None


def interval(value: Any) -> int:
    """-1 is never."""
    return max(0, whole(value))


def switch(value: Any) -> bool:
    if (word := str(value).lower()) not in ("true", "1", "yes", "false", "0", "no"):
        raise ValueError("true or false")
    return word in ("true", "1", "yes")


def words(value: Any) -> list[str]:
    """Several words, or one list that was quoted."""
    parts = value if isinstance(value, list) else text(value).strip("[]()").replace(",", " ").split()
    return [word for part in parts if (word := text(part).strip("'\" "))]


def paths(value: Any) -> list[str]:
    parts = value if isinstance(value, list) else text(value).split(",")
    return [path for part in parts if (path := text(part).strip())]


def numbers(value: Any) -> list[float]:
    return list(map(number, words(value)))


def modules(value: Any) -> list[str] | None:
    return None if (found := words(value)) == ["all-linear"] else found


def scalar(value: Any) -> Any:
    """A number or a truth value, if it looks like one."""
    try:
        return json.loads(value.lower() if value in ("True", "False") else value) if isinstance(value, str) else value
    except ValueError:
        return value


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(found := scalar(value), dict):
        raise ValueError("a JSON object")
    return found


def one_of(*same: str, **renamed: Any) -> Reader:
    choices = {name: name for name in same} | renamed

    def read(value: Any) -> Any:
        if (word := text(value[0] if isinstance(value, list) and len(value) == 1 else value)) not in choices:
            raise ValueError(f"only {', '.join(choices)} here")
        return choices[word]

    return read


@dataclass(frozen=True)
class To:
    """It becomes this setting. With `.*`, what follows `kwargs.` in the flag is the key."""

    settings: str
    read: Reader = text
    default: Any = None  # The peer's, as read.
    note: str = ""


@dataclass(frozen=True)
class Used(To):
    """The peer's `finish` works these settings out from it."""


@dataclass(frozen=True)
class Needless:
    why: str


@dataclass(frozen=True)
class Refused:
    instead: str
    unless: tuple[Any, ...] = (False,)  # At these values it asks for nothing that Oarlock lacks.


@dataclass(frozen=True)
class Secret:
    """It goes into this variable of the job's environment, and nowhere else."""

    variable: str


Rule = To | Needless | Refused | Secret
# By a flag's spellings, with spaces between them. The first is its name in `finish`. They may have wildcards.
Table = dict[str, Rule]

MEMORY = Needless("passes are sized by learner.micro_batch_tokens, which never changes the gradient")
SPEED = Needless("it only tunes the peer's own speed or memory")
ATTENTION = Needless("the fastest attention that can run is chosen, and samples are always packed and kept apart")
LOGGING = Needless("every step goes to metrics.jsonl, and every answer to samples/")
PLACEMENT = Needless("Oarlock places its own services")
REMOTE_CODE = Needless("remote code is never run, so the architecture must be one that transformers has")
PRECISION = Needless("learner.dtype=auto is bf16 on a GPU that has it, and otherwise fp32")
TOP_P = Refused("sampling is from the whole distribution. Lower the temperature instead", (1,))
TOP_K = Refused(TOP_P.instead, (0, -1))
