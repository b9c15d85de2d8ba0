"""Splits a quoted piece of a shell script into statements and their words. It runs and expands nothing."""

import re
import shlex

from oarlock_common.errors import InputError

_WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s;&|<>'"\\])+"""
_TOKEN = re.compile(
    rf"(?P<skipped>#.*|[\d&]?[<>]+&?[ \t]*{_WORD}|[^\S\n]+)|(?P<end>[;&|\n])|(?P<word>{_WORD})|(?P<odd>.)"
)
# A line goes on after a backslash, and before a flag, whose backslash may have been lost.
_CONTINUED = re.compile(r"\\[ \t]*\r?\n|(?=\n[ \t]*(?:--|\+*\w+\.[\w.]+=))\n")


def statements(script: str) -> list[list[str]]:
    found: list[list[str]] = [[]]
    joined = _CONTINUED.sub("\v", script.rstrip().removesuffix("\\"))
    for token in _TOKEN.finditer(re.sub(r"(?<=\s)#[^\v\n'\"]*(?=\v)", "", joined)):
        if token["odd"]:
            raise InputError("The command has a quote that is not closed.")
        if token["end"]:
            found.append([])
        elif (word := token["word"]) and word.strip('"') not in ("$@", "${@}"):
            if "$" in re.sub(r"'[^']*'|\\.", "", word):
                raise InputError(
                    "The command has a `$`. Leave out the quotes round it all, so that the shell expands that."
                )
            found[-1] += shlex.split(word)
    return found
