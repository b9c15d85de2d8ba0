"""Audits a run as a whole: its steps, its use of the data, and its files."""

import json
import sqlite3
from dataclasses import dataclass

from oarlock.records.run_folder import RunFolder, open_ledger
from oarlock.tools.audit.agreement import check_agreement
from oarlock.tools.audit.records import Breach, Records, read_records
from oarlock.tools.audit.samples import check_samples
from oarlock_common.errors import DamagedError
from oarlock_common.files import hash_file
from oarlock_common.formats import checkpoints


@dataclass(frozen=True)
class Checked:
    """Counts of what an audit checked."""

    steps: int
    steps_with_samples: int
    samples: int
    rows: int
    skipped_rows: int
    checkpoints: int


def audit(folder: RunFolder) -> Checked:
    """Audits a run folder, and returns counts of what was checked. Raises `Breach` at the first violation."""
    # Read metrics.jsonl before the ledger, so that in a live run it cannot be ahead of the ledger.
    lines = _metrics_lines(folder)
    try:
        with open_ledger(folder) as db:
            records = read_records(db)
    except (sqlite3.Error, DamagedError, ValueError, KeyError, TypeError) as error:
        raise Breach("G1", f"the ledger {folder.ledger} is damaged: {error}") from None
    _check_steps(records)
    _check_metrics_file(records, folder, lines)
    _check_rows(records)
    _check_rewards(records)
    check_agreement(records)
    _check_checkpoints(records, folder)
    _check_replay(records, folder)
    counts = [count for step in records.steps if (count := check_samples(step, records, folder)) is not None]
    committed = records.committed
    rows = sum(len(step.rows) for step in committed)
    skipped = sum(len(step.skipped) for step in committed)
    return Checked(len(committed), len(counts), sum(counts), rows, skipped, len(records.checkpoints))


def _check_steps(records: Records) -> None:
    for expected, step in enumerate(records.steps, start=1):
        if step.number != expected:
            raise Breach("G1", f"step {expected} is missing from the ledger, which has step {step.number}.")
        if step.metrics is None and step is not records.steps[-1]:
            raise Breach("G1", f"step {step.number} is not committed, but a later step is logged.")
        if step.metrics is not None and (step.metrics.get("step"), step.metrics.get("lr")) != (step.number, step.lr):
            raise Breach("G1", f"step {step.number} was committed with another number or rate than it was logged with.")
    if records.exports and records.exports[-1] > len(records.committed):
        raise Breach("G1", f"step {records.exports[-1]} was exported, but is not committed.")


def _check_metrics_file(records: Records, folder: RunFolder, lines: list[str]) -> None:
    committed = records.committed
    # After a crash, the line of the last step may be missing or torn until the run is resumed.
    needed = len(committed) - (records.exports[-1:] != [len(committed)])
    for number, line in enumerate(lines, start=1):
        try:
            same = number <= len(committed) and json.loads(line) == committed[number - 1].metrics
        except ValueError:
            same = False
        if not same:
            raise Breach("G1", f"line {number} of {folder.metrics} is not what the ledger has for step {number}.")
    if (count := len(_metrics_lines(folder))) < needed:
        raise Breach("G1", f"{folder.metrics} has no line for step {count + 1}.")


def _metrics_lines(folder: RunFolder) -> list[str]:
    text = folder.metrics.read_text(encoding="utf-8", errors="replace") if folder.metrics.is_file() else ""
    return text.split("\n")[:-1]


def _check_rows(records: Records) -> None:
    epoch = 0
    taken = dict[int, int]()
    order = ""
    for step in records.steps:
        if step.inputs["order"] != order:  # With other rows, the epoch starts again.
            taken = {}
            order = step.inputs["order"]
        if step.epoch != epoch:
            raise Breach("G4", f"step {step.number} is of epoch {step.epoch}, where epoch {epoch} was due.")
        for row in (*step.rows, *step.skipped):
            if row in taken:
                raise Breach(
                    "G4", f"row {row} is used twice in epoch {epoch}: in steps {taken[row]} and {step.number}."
                )
            taken[row] = step.number
        for row in step.skipped:
            if (step.inputs["data"], row) not in records.explained:
                raise Breach("G4", f"step {step.number} skipped row {row} with no recorded reason.")
        ends = step.cursor == (epoch + 1, 0)
        passed = int(step.inputs["rows"]) if ends else step.cursor[1]
        if len(taken) != passed or not (ends or step.cursor[0] == epoch):
            raise Breach("G4", f"by step {step.number}, epoch {epoch} has passed {passed} rows and used {len(taken)}.")
        if ends:
            epoch = epoch + 1
            taken = {}


def _check_rewards(records: Records) -> None:
    for step in records.committed:
        if step.metrics and step.settings["reward"]:
            # A reward swap made after a step was scored applies to it only if a crash had it scored again.
            earlier = [change.version for change in records.reward_changes if change.step < step.number]
            allowed = earlier[-1:] + [change.version for change in records.reward_changes if change.step == step.number]
            if (used := step.metrics.get("reward_version")) not in allowed:
                had = "".join(earlier[-1:]) or "none"
                raise Breach("G7", f"step {step.number} records the reward {used}, and its job had {had}.")


def _check_checkpoints(records: Records, folder: RunFolder) -> None:
    for number in records.checkpoints:
        if not 0 < number <= len(records.committed):
            raise Breach("G8", f"the ledger lists a checkpoint of step {number}, which is not committed.")
        try:
            saved = checkpoints.read(folder.checkpoint(number))
        except DamagedError as error:
            raise Breach("G8", str(error)) from None
        recorded = records.steps[number - 1].weights_hash  # Empty in a job with no replicas.
        if saved.step != number or (recorded and saved.weights_hash != recorded):
            raise Breach("G8", f"{folder.checkpoint(number)} does not hold the weights of step {number}.")
    if records.exports and not any(number >= records.exports[-1] for number in records.checkpoints):
        raise Breach("G8", f"step {records.exports[-1]} was exported, but no checkpoint of it or a later step is kept.")


def _check_replay(records: Records, folder: RunFolder) -> None:
    start = max(records.checkpoints, default=0)
    for step in records.steps:
        path = folder.batch(step.number)
        if path.exists() and hash_file(path) != step.batch_hash:
            raise Breach("G2", f"{path} is not the batch that was logged for step {step.number}.")
        if step.number > start and not path.exists():
            raise Breach("G2", f"the batch of step {step.number} is missing, so it could not be replayed.")
