"""Reads the reward that a job names."""

import hashlib
from pathlib import Path

from oarlock.text_files import read_bytes
from oarlock_common.errors import InputError
from oarlock_common.settings import JobSettings
from oarlock_protos.v1.reward_pb2 import Scorer


def read_scorer(use: str) -> Scorer:
    """A file is read once, when the job is submitted, and its hash is its version."""
    file, _, function = use.rpartition(":")
    if file.endswith(".py") and function.isidentifier():
        source = read_bytes(Path(file))
        digest = hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:12]
        return Scorer(name=function, source=source, path=file, version=f"{function}@{digest}")
    if not use.isidentifier():
        raise InputError(f"reward.use should be `gsm8k` or file.py:function; got {use!r}.")
    return Scorer(name=use, version=use)


def scorer_of(settings: JobSettings) -> Scorer:
    return read_scorer(settings.reward.use) if settings.reward else Scorer()
