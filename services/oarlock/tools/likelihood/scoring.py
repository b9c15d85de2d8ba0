"""Computes the log-likelihoods of texts in a child process that runs the learner's code."""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

from oarlock.hub.models import resolve_model
from oarlock.jobs.locations import model_location
from oarlock.launch.roles import require_libraries, run_in_foreground
from oarlock_common.errors import InputError, OarlockError
from oarlock_common.process.environment import python_module


def score_texts(model: str, texts: list[str], hub: str, **options: object) -> list[tuple[float, int]]:
    """Returns each text's log-likelihood, and the number of tokens that it is summed over."""
    require_libraries("learner")
    folder = resolve_model(model_location(model), hub)
    with tempfile.TemporaryDirectory(prefix="oarlock-likelihood-") as scratch:
        asked = Path(scratch, "request.json")
        answered = Path(scratch, "reply.json")
        asked.write_text(
            json.dumps({"model": str(folder.path), "context": folder.context_length, "texts": texts} | options)
        )
        command = python_module("oarlock_learner.likelihood", str(asked), str(answered))
        quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
        if status := asyncio.run(run_in_foreground("The scoring", command, quiet, stdout=sys.stderr)):
            raise (InputError if status == InputError.exit_status else OarlockError)("No line was scored.")
        return [(total, count) for total, count in json.loads(answered.read_text())]
