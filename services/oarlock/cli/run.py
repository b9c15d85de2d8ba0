import asyncio
from pathlib import Path
from typing import Annotated

import typer

from oarlock.cli.options import AllowChanges, Overrides
from oarlock.job_file import load_job
from oarlock.launch.local import run_locally


def run(
    job: Annotated[Path, typer.Argument(metavar="JOB.yaml", help="The job file.")],
    overrides: Overrides = None,
    allow_changes: AllowChanges = False,
) -> None:
    """Start the services that a job needs, run it, and stop them. The same command again resumes it."""
    raise typer.Exit(asyncio.run(run_locally(load_job(job, overrides or []), allow_changes)))
