"""The `Table` interface that every reader implements, and the limits on a row's size and nesting."""

from typing import Any, Protocol

from oarlock_common.errors import InputError

Row = dict[str, Any]

MAX_ROW_BYTES = 16 << 20
MAX_DEPTH = 64


class Struct(dict[str, Any]):
    """A nested object of a Parquet or Arrow file, which has a null for each field that only other rows use."""


class Table(Protocol):
    fingerprint: str  # A hash of the contents, independent of the path.

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...

    def where(self, index: int) -> str:
        """Returns the row's location for messages, such as its file and line."""


def too_large(where: str) -> InputError:
    return InputError(f"{where} is over {MAX_ROW_BYTES >> 20} MiB, the limit for one row. Split it into several rows.")


def too_deep(where: str) -> InputError:
    return InputError(f"{where} is nested more than {MAX_DEPTH} deep, which is the limit. Flatten it.")


def changed(name: str) -> InputError:
    return InputError(f"{name} has changed since the job opened it. Put it back and resume, or start a new run.")
