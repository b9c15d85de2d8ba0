import asyncio
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from oarlock.launch.roles import require_libraries, run_in_foreground
from oarlock.records.run_folder import RunFolder, step_of
from oarlock_common.errors import InputError
from oarlock_common.process.environment import python_module


def export(
    source: Annotated[
        Path, typer.Argument(metavar="RUN_OR_CHECKPOINT", help="A run folder means its newest checkpoint.")
    ],
    output: Annotated[Path, typer.Argument(metavar="FOLDER", help="The model folder to create.")],
    step: Annotated[int | None, typer.Option(help="Take this step's checkpoint from the run.")] = None,
    best: Annotated[bool, typer.Option("--best", help="Take the one that checkpoint.keep_best kept.")] = False,
    model: Annotated[Path | None, typer.Option(help="The run's starting model, if its folder has moved.")] = None,
) -> None:
    """Turn a checkpoint into a Hugging Face model folder, and check it by reloading it."""
    checkpoint = source if (source / "checkpoint.json").is_file() else _in_run(RunFolder(source), step, best)
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise InputError(f"{output} already exists. Choose a new folder.")
    require_libraries("learner")
    paths = [os.path.realpath(path) for path in (checkpoint, output, model) if path]
    command = python_module("oarlock_learner.convert", *paths)
    quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
    if status := asyncio.run(run_in_foreground("The export", command, quiet, stdout=sys.stderr)):
        raise typer.Exit(status)
    print(paths[1])


def _in_run(run: RunFolder, step: int | None, best: bool) -> Path:
    steps = sorted(number for path in run.checkpoints.glob("step-*") if (number := step_of(path)) is not None)
    if not steps:
        raise InputError(f"{run.root} is neither a checkpoint nor a run folder that has one.")
    if best:
        if not run.best_checkpoint.is_dir():
            raise InputError(f"{run.root} has no best checkpoint. Set checkpoint.keep_best to have one kept.")
        return run.best_checkpoint
    if step is not None and step not in steps:
        raise InputError(f"{run.root} has no checkpoint of step {step}. It has: {', '.join(map(str, steps))}.")
    return run.checkpoint(steps[-1] if step is None else step)
