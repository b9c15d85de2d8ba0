"""Reads a user's Python file, and the modules beside it that it imports."""

import ast
import codecs
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from oarlock.jobs.text_files import read_bytes, read_text
from oarlock_common.errors import InputError

MAX_BYTES = 16 << 20


def read_python(path: Path) -> bytes:
    """Returns a Python file's bytes, normalized so that line endings and byte-order marks make no difference."""
    source = read_bytes(path)
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return read_text(path).encode()
    return source.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def imported_modules(path: Path, source: bytes) -> dict[str, bytes]:
    """Returns the local modules that the file imports, directly or not, by their paths from its folder."""
    modules: dict[str, bytes] = {}
    unread = [(list[str](), source)]
    size = len(source)
    while unread and size <= MAX_BYTES:
        for name in _imports(*unread.pop()):
            for relative in (f"{name}/__init__.py", f"{name}.py"):
                if relative not in modules and relative != path.name and (path.parent / relative).is_file():
                    modules[relative] = read_python(path.parent / relative)
                    unread.append((relative.split("/")[:-1], modules[relative]))
                    size += len(modules[relative])
    if size > MAX_BYTES:
        raise InputError(f"{path} has over {MAX_BYTES >> 20} MiB of code, with what it imports. Install some of it.")
    return modules


def _imports(package: list[str], source: bytes) -> Iterator[str]:
    """Yields every module that the code may import, as a path with no suffix."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):  # The worker that loads it says what is wrong.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = []
            if isinstance(node, ast.ImportFrom):
                base = package[: len(package) + 1 - node.level] if node.level else []
                base += node.module.split(".") if node.module else []
            for names in (base + alias.name.split(".") for alias in node.names):
                if names[0] not in sys.stdlib_module_names:
                    yield from ("/".join(names[:end]) for end in range(1, len(names) + 1))
