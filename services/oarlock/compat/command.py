"""Takes a pasted command apart: its environment, its launcher, its program and its flags."""

import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from oarlock.job_file import read_tree
from oarlock_common.errors import InputError

_PROGRAMS = {
    r"(?:.*[./])?train_(sft|rm|dpo|kto|prm|ppo)(?:_ray)?(?:\.py)?": "openrlhf",
    r"(?:.*[./])?main_(ppo)(?:\.py)?": "verl",
    r"(?:.*[./])?run_(mlm)(?:\.py)?": "transformers",
    r"(?:(?:.*[./])?trl[./ ](?:scripts[./])?|.*/scripts/)(sft|dpo|kto|grpo)(?:\.py)?": "trl",
}
_KNOWN = "OpenRLHF's train_sft, train_rm, train_dpo, train_kto, train_prm and train_ppo_ray; veRL's main_ppo; "
_KNOWN += "trl sft, dpo, kto and grpo; and run_mlm.py"
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SHELL = re.compile(r"\||&|&&|;|\d?>>?\S*|&>\S*")  # From here on, a quoted command is the shell's.
_PER_NODE = ("num_gpus", "nproc_per_node")


class Flag(NamedTuple):
    typed: str  # Its name, as the user knows it.
    name: str
    value: Any  # True if it has none, a list if it has several, and otherwise text unless it is from a file.


@dataclass
class Command:
    peer: str
    task: str
    flags: list[Flag]
    launcher: list[Flag] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    processes: int | None = None  # That the launcher would start.


def parse(words: Sequence[str]) -> Command:
    words = _tidied(words)
    for start, (pattern, peer) in itertools.product(range(len(words)), _PROGRAMS.items()):
        length = 2 if Path(words[start]).name == "trl" else 1
        if not words[start].startswith("-") and (found := re.fullmatch(pattern, " ".join(words[start:][:length]))):
            rest = words[start + length :]
            flags = list(_overrides(rest) if peer == "verl" else _with_files(rest, peer))
            return _launched(Command(peer, found[1], flags), words[:start])
    raise InputError(f"The command runs no program that Oarlock knows. Those are {_KNOWN}.")


def _tidied(words: Sequence[str]) -> list[str]:
    """A backslash that ended a line arrives as a word, or as a space before the next."""
    if len(words) == 1:
        try:
            words = shlex.split(re.sub(r"(?m)^\s*#.*$|\\[ \t]*\r?$", " ", words[0]))
        except ValueError as error:
            raise InputError(f"The command cannot be split into words: {error}.") from None
        words = list(itertools.takewhile(lambda word: not _SHELL.fullmatch(word), words))
    words = [re.sub(r"^[\\\s]+(?=--|[+\w.]+=|$)", "", word).removesuffix("\r") for word in words]
    return [word for word in words if word not in ("", "$@", "${@}")]


def _dashed(words: Sequence[str]) -> Iterator[Flag]:
    starts = [index for index, word in enumerate(words) if word.startswith("--")]
    for start, end in itertools.pairwise([*starts, len(words)]):
        typed, equals, first = words[start].partition("=")
        values = [first] * bool(equals) + list(words[start + 1 : end])
        yield Flag(typed, typed[2:].replace("-", "_"), values[0] if len(values) == 1 else values or True)


def _with_files(words: Sequence[str], peer: str) -> Iterator[Flag]:
    """TRL takes a YAML file, which its flags override, and run_mlm.py a JSON file."""
    flags = list(_dashed(words))
    files = [flag.value for flag in flags if flag.name == "config" and peer == "trl"]
    if words and not words[0].startswith("--"):
        if peer != "transformers" or not words[0].endswith(".json"):
            raise InputError("The word after the program's name is no flag. Check the command's quotes.")
        files.append(words[0])
    for file in files:
        yield from (Flag(str(name), str(name), value) for name, value in read_tree(Path(str(file))).items())
    yield from (flag for flag in flags if flag.name != "config" or peer != "trl")


def _overrides(words: Sequence[str]) -> Iterator[Flag]:
    """Hydra's."""
    for number, word in enumerate(words, 1):
        if word.startswith("--"):
            yield next(_dashed([word]))
        elif "=" in word:
            typed, _, text = word.partition("=")
            yield Flag(typed, typed.lstrip("+"), _hydra_value(text))
        elif number == 1 or not words[number - 2].startswith("--"):
            raise InputError(f"veRL's argument {number} is not key=value. Check the quotes round any list before it.")


def _hydra_value(text: str) -> Any:
    if len(text) > 1 and text[0] == text[-1] in "'\"":
        return _hydra_value(text[1:-1]) if text[1:2] == "[" else text[1:-1]
    if text.startswith("[") and text.endswith("]"):
        return [_hydra_value(part.strip()) for part in text[1:-1].split(",") if part.strip()]
    return None if text.lower() in ("null", "none") else text


def _launched(command: Command, words: Sequence[str]) -> Command:
    before_flags = itertools.takewhile(lambda word: not word.startswith("--"), words)
    command.environment = {found[1]: found[2] for word in before_flags if (found := _ASSIGNMENT.fullmatch(word))}
    command.launcher = [flag for flag in _dashed(words) if flag.name not in ("", "module")]
    given = {flag.name: str(flag.value[0] if isinstance(flag.value, list) else flag.value) for flag in command.launcher}
    if "config_file" in given:  # accelerate's
        given = {name: str(value) for name, value in read_tree(Path(given["config_file"])).items()} | given
    if steps := given.get("gradient_accumulation_steps"):
        command.flags.insert(0, Flag("--gradient_accumulation_steps", "gradient_accumulation_steps", steps))
    counts = {name: int(text) for name, text in given.items() if text.isdecimal()}
    if found := re.fullmatch(r"localhost:([\d,]+)", given.get("include", "")):
        command.environment["CUDA_VISIBLE_DEVICES"] = found[1]
    visible = [each for each in command.environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if each.strip()]
    per_node = next((counts[name] for name in _PER_NODE if name in counts), len(visible))
    command.processes = (
        counts.get("num_processes") or per_node * counts.get("nnodes", counts.get("num_nodes", 1)) or None
    )
    return command
