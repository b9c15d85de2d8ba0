import asyncio
import os
import sys
from typing import Annotated

import typer

from oarlock.cli.options import AllowChanges
from oarlock.cli.tables import one_line
from oarlock.launch.local import run_locally


def import_command(
    words: Annotated[list[str], typer.Argument(metavar="-- PEER COMMAND...", help="As you would have run it.")],
    run: Annotated[bool, typer.Option("--run", help="Run the job, in place of printing it.")] = False,
    allow_changes: AllowChanges = False,
) -> None:
    """Translate an OpenRLHF, veRL, TRL or run_mlm.py command into a job file, and report what became of each flag."""
    from oarlock.compat import importing

    job = importing.translate(words)
    print("\n".join(map(one_line, job.account())), file=sys.stderr)
    settings = importing.settings_of(job)
    if not run:
        print(importing.job_file(job), end="")
        return
    os.environ.update(job.environment)
    if not job.resumes and (earlier := importing.move_aside(settings.output_dir)):
        print(f"The run that was in the folder is now in {earlier}.", file=sys.stderr)
    raise typer.Exit(asyncio.run(run_locally(settings, allow_changes)))
