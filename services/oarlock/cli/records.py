"""The commands that work on a run folder's records, with no cluster."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from oarlock.launch.roles import require_libraries
from oarlock.records.run_folder import RunFolder

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]


def audit(run: Run) -> None:
    """Check a run's records against Oarlock's guarantees. Exits 1, naming the first breach."""
    require_libraries("orchestrator")
    from oarlock.tools.audit.run import audit as audit_run

    found = audit_run(RunFolder(run))
    print(
        f"No breach in {found.steps} step(s), {found.rows} trained row(s), {found.skipped_rows} skipped, "
        f"{found.checkpoints} checkpoint(s), and the {found.samples} sample(s) kept from {found.steps_with_samples} "
        "step(s)."
    )


def fork(
    run: Run,
    output: Annotated[Path, typer.Argument(metavar="NEW_RUN", help="The run folder to create.")],
    step: Annotated[int | None, typer.Option(min=1, help="Of the checkpoint. Default: the newest.")] = None,
) -> None:
    """Start a new run from a checkpoint, with its optimizer state, its position in the data and its history."""
    require_libraries("orchestrator")
    from oarlock.tools.fork import fork_run

    step = fork_run(RunFolder(run), output.absolute(), step)
    job_file = RunFolder(output).job_file
    print(job_file)
    command = f"oarlock run {shlex.quote(str(job_file))} [key=value ... --allow-changes]"
    print(f"Forked at step {step}. Go on with `{command}`, or submit it.", file=sys.stderr)
