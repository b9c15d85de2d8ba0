"""Detects a text file's encoding and gzip compression, and opens it as a stream."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Self, TextIO, cast

from oarlock.data.readers.base import MAX_ROW_BYTES
from oarlock_common.errors import InputError

log = logging.getLogger(__name__)

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
    "\ufeff".encode("gb18030"): "gb18030",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"PAR1\x15": "Parquet. End its name with .parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_SAMPLE_BYTES = 1 << 16
_BAD_BYTES = "\udfff"  # No valid text decodes to this.


@dataclass(frozen=True)
class EncodedFile:
    path: Path
    name: str  # For messages.
    zipped: bool
    encoding: str = "utf-8"
    stated: bool = False  # Whether a byte-order mark or data.encoding gave the encoding.

    @classmethod
    def inspect(cls, path: Path, name: str, encoding: str | None) -> Self:
        with path.open("rb") as raw:
            file = cls(path, name, zipped=raw.read(2) == b"\x1f\x8b")
        with file.binary() as stream:
            head = stream.read(_SAMPLE_BYTES)
        for mark, what in _NOT_TEXT.items():
            if head.startswith(mark):
                raise InputError(f"{name} is {what}.")
        # A mark comes first, since one `data.encoding` covers all of a job's files.
        if marked := next((codec for mark, codec in _MARKS.items() if head.startswith(mark)), None):
            return replace(file, encoding=marked, stated=True)
        even = head[::2].count(0)
        odd = head[1::2].count(0)
        order = "-be" if even > odd else "-le"
        if not encoding:
            return replace(file, encoding="utf-16" + order) if abs(even - odd) > len(head) / 4 else file
        codec = _codec(encoding)
        if codec != "utf-8" and not head.isascii() and "\ufffd" not in head.decode(errors="replace")[:-1]:
            log.warning("%s looks like UTF-8, but data.encoding has it read as %s.", name, encoding)
        return replace(file, encoding=codec + order if codec in ("utf-16", "utf-32") else codec, stated=True)

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        try:
            with gzip.open(self.path) if self.zipped else self.path.open("rb") as stream:
                yield cast(IO[bytes], stream)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{self.name} is a damaged or incomplete gzip file ({error}). Copy it again.") from None

    @contextmanager
    def text(self, newline: str | None = None, errors: str = "strict") -> Iterator[TextIO]:
        with self.binary() as stream, io.TextIOWrapper(stream, self.encoding, errors, newline) as text:
            yield text

    def head(self) -> str:
        """Returns the start of the text for format detection, with line ends unchanged and bad bytes replaced."""
        with self.text("", "replace") as text:
            return text.read(_SAMPLE_BYTES).lstrip("\ufeff")

    def reconsidered(self) -> Self:
        """After a decoding failure, returns the file as GB18030 if it clearly is, or raises an error with the line."""
        if self.encoding == "utf-8" and not self.stated and self._is_chinese():
            log.info("%s is not UTF-8, and is read as GB18030. If that is wrong, set data.encoding.", self.name)
            return replace(self, encoding="gb18030")
        raise self._undecodable()

    def _undecodable(self) -> InputError:
        line = 1
        bad = None
        with self.text(errors="oarlock-mark") as text:
            while not bad and (block := text.read(1 << 20)):
                bad = re.search(f"[\0{_BAD_BYTES}]", block)
                line += block.count("\n", 0, bad.start() if bad else None)
        if bad and bad[0] == "\0":
            return InputError(
                f"{self.name}, line {line}: this is not {self.encoding.upper()} text, since it has a NUL byte. Remove "
                "that, or set data.encoding if the file is UTF-16."
            )
        return InputError(
            f"{self.name}, line {line}: this is not {self.encoding.upper()} text. Save the file as UTF-8, or set "
            "data.encoding to its encoding, such as cp1252 (Western European Windows) or gb18030 (Chinese)."
        )

    def _is_chinese(self) -> bool:
        """Returns whether the file reads as Chinese in GB18030.

        Most bytes decode as GB18030, so that alone proves little. charset_normalizer, limited to the encodings that
        are guessed here, takes French, Russian, Japanese and Korean for it.
        """
        sample = bytearray()
        as_utf8 = 0
        with self.binary() as stream:
            while len(sample) < _SAMPLE_BYTES and (line := stream.readline(MAX_ROW_BYTES)):
                if not line.isascii():
                    sample += line
                    as_utf8 += len(re.sub(rb"[\0-\x7f]+", b"", line.decode(errors="ignore").encode()))
        try:
            text = codecs.getincrementaldecoder("gb18030")().decode(bytes(sample))
        except UnicodeDecodeError:
            return False
        runs = re.findall(r"[^\0-\x7f]+", text[:_SAMPLE_BYTES])
        if not runs or as_utf8 > 0.8 * len(re.sub(rb"[\0-\x7f]+", b"", sample)):  # UTF-8 with some damage.
            return False
        codes = [character.encode("gb18030") for run in runs for character in run]
        rows = [code[0] for code in codes if len(code) == 2 and code[1] >= 0xA1]
        common = sum(0xB0 <= row <= 0xD7 for row in rows)  # The 3,755 everyday characters.
        punctuation = sum(0xA1 <= row <= 0xA3 for row in rows)
        in_words = sum(len(run) for run in runs if len(run) > 1)  # Accented Latin letters come alone.
        korean = common >= 12 and sum(0xC9 <= row <= 0xD7 for row in rows) < 0.05 * common  # Hangul ends at row C8.
        return common >= 2 and common + punctuation >= 0.85 * len(codes) and in_words >= len(codes) / 2 and not korean


def refuse_nul(block: bytes) -> None:
    """Raises UnicodeError on a NUL byte: valid UTF-8, but in a text file it means another encoding or a broken copy."""
    if b"\0" in block:
        raise UnicodeError("NUL byte")


def _codec(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(f"data.encoding: {encoding} is not an encoding. Give one such as cp1252 or gb18030.") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


# Marks bad bytes in the decoded text, where lines can be counted whatever the encoding.
codecs.register_error("oarlock-mark", lambda error: (_BAD_BYTES, cast(UnicodeDecodeError, error).end))
