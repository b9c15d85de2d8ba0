"""`data.template`: text around a prompt, with `{}` for the prompt and `{name}` for a column."""

import string
from typing import Any

from oarlock_common.errors import InputError

Row = dict[str, Any]
_ADVICE = "Use {} for the prompt, {name} for a column, and {{ and }} for literal braces."


def lookup(row: Row, key: str) -> Any:
    """Returns a row's column or, for a dotted key, a nested field. Case is ignored unless there is an exact match."""
    if key in row:
        return row[key]
    for name in row:
        if name.strip().lower() == key.lower():
            return row[name]
    outer, dot, inner = key.partition(".")
    return lookup(value, inner) if dot and isinstance(value := lookup(row, outer), dict) else None


class Template:
    def __init__(self, template: str) -> None:
        try:
            self._parts = [(text, name) for text, name, _, _ in string.Formatter().parse(template)]
        except ValueError as error:
            raise InputError(f"data.template: {error}. {_ADVICE}") from None
        self.names = names = [name.lower() for _, name in self._parts if name is not None]
        if "" in names and (names.count("") > 1 or "prompt" in names or "\\boxed{}" in template):
            raise InputError(f"data.template has a {{}} that seems not meant for the prompt. {_ADVICE}")

    def fill(self, prompt: str, prompt_key: str, row: Row) -> str:
        if not {"", "prompt", prompt_key.lower()} & set(self.names):
            raise InputError(f"data.template has no place for the prompt, which is in `{prompt_key}`. {_ADVICE}")
        return "".join(text + ("" if name is None else _field(name, prompt, row)) for text, name in self._parts)


def _field(name: str, prompt: str, row: Row) -> str:
    value = prompt if name in ("", "prompt") else lookup(row, name)
    if value is None:
        raise InputError(f"data.template uses {{{name}}}, but the row has only {', '.join(row)}.")
    return str(value)
