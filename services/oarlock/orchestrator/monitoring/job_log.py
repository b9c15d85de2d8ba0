"""Per-job log files in a process that may run several jobs, and paged reading of logs."""

import contextlib
import contextvars
import logging
import logging.handlers
import os
from collections.abc import Iterator
from pathlib import Path

from oarlock_common.files import writing
from oarlock_common.serving.service import LOG_FORMAT

PAGE_BYTES = 1 << 20

# Tasks and threads inherit it from the one that runs the job.
current_job = contextvars.ContextVar("current_job", default="")


@contextlib.contextmanager
def logging_to(path: Path, job_id: str, limit_mb: float) -> Iterator[None]:
    with writing(path):
        handler = logging.handlers.RotatingFileHandler(
            path, maxBytes=int(limit_mb * 1e6), backupCount=1, encoding="utf-8", errors="backslashreplace"
        )
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    handler.addFilter(lambda _: current_job.get() == job_id)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()


class ClusterHandler(logging.StreamHandler):
    """Log handler for a standing cluster, which tags each line with its job's id."""

    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record)
        return f"{line} [{job_id}]" if (job_id := current_job.get()) else line


def read_page(path: Path, offset: int) -> tuple[bytes, int]:
    """Returns a page of a log and the offset after it. If the log is now shorter than `offset`, it starts from 0."""
    try:
        with path.open("rb") as file:
            offset = offset if 0 <= offset <= os.fstat(file.fileno()).st_size else 0
            text = os.pread(file.fileno(), PAGE_BYTES, offset)
    except FileNotFoundError:
        return b"", 0
    return text, offset + len(text)
