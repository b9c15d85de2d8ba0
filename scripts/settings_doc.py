"""Writes the tables of docs/settings.md from the schema. With --check, fails if they are stale."""

import itertools
import json
import sys
import typing
from pathlib import Path

from pydantic.fields import FieldInfo

from oarlock.jobs.job_file import ALIASES, fields
from oarlock.plan.choose import CHOSEN

PAGE = Path(__file__).resolve().parent.parent / "docs" / "settings.md"
MARK = "<!-- `make docs` writes the rest of this page. -->\n"


def row(name: str, field: FieldInfo) -> str:
    if field.is_required():
        default = "unset" if "Unset:" in (field.description or "") else "required"
    else:
        default = "unset" if field.default is None else "`" + json.dumps(field.default).strip('"') + "`"
    if name in CHOSEN:
        default = "planned" if field.default is None else f"planned, or {default}"
    choices = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is typing.Literal else ()
    options = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
    names = " or ".join(f"`{each}`" for each in (name, *(alias for alias in ALIASES if ALIASES[alias] == name)))
    return f"| {names} | {default} | {field.description}{options} |\n"


def tables() -> str:
    text = ""
    for section, entries in itertools.groupby(fields(), key=lambda entry: entry[0].rpartition(".")[0]):
        text += f"\n## {section or 'Top level'}\n\n| Key | Default | Meaning |\n|---|---|---|\n"
        text += "".join(itertools.starmap(row, entries))
    return text


if __name__ == "__main__":
    present = PAGE.read_text()
    fresh = present.partition(MARK)[0] + MARK + tables()
    if "--check" not in sys.argv:
        PAGE.write_text(fresh)
    elif fresh != present:
        sys.exit("docs/settings.md is stale. Run `make docs`.")
