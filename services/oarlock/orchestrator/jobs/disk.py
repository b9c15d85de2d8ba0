"""Pauses a job before its disk fills."""

import asyncio
import logging
import shutil
from pathlib import Path

from oarlock.orchestrator.monitoring.activity import Activity

log = logging.getLogger(__name__)

_CHECK_S = 1.0


def has_room(folder: Path, needed_bytes: float) -> bool:
    return shutil.disk_usage(folder).free >= needed_bytes


async def wait_for_room(folder: Path, needed_bytes: float, activity: Activity) -> None:
    """Pauses the job until `folder` has `needed_bytes` free. Nothing is deleted to make room."""
    if (free := shutil.disk_usage(folder).free) >= needed_bytes:
        return
    problem = f"{folder} has {free / 1e9:.3g} GB free, and the job wants {needed_bytes / 1e9:.3g} GB"
    log.warning("Paused: %s (storage.min_free_gb, and room for a checkpoint). Free some to go on.", problem)
    activity.state = "paused"
    try:
        with activity.phase("disk", f"disk space: {problem}"):
            while not has_room(folder, needed_bytes):
                await asyncio.sleep(_CHECK_S)
    finally:
        activity.state = "running"
    log.info("There is room on the disk again.")
