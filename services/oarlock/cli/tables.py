from collections.abc import Mapping, Sequence
from typing import Any


def table(rows: list[list[str]]) -> str:
    """Formats rows as plain aligned columns, which survive a pipe."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def records_table(records: Sequence[Mapping[str, Any]], names: Sequence[str]) -> str:
    cells = [["-" if record[name] is None else one_line(str(record[name])) for name in names] for record in records]
    return table([[name.upper() for name in names], *cells])


def one_line(text: str) -> str:
    """Replaces unprintable characters with spaces, so that a user's text cannot break a row or steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
