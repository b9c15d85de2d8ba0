"""The simulation finds bugs that are planted in the ledger and in recovery. None of them shows without a fault."""

import dataclasses

import pytest

from oarlock.data.order import Cursor
from oarlock.orchestrator.jobs import job
from oarlock.orchestrator.jobs.checkpoints import Checkpoints
from oarlock.orchestrator.jobs.loop import StepLoop
from oarlock.state.group_store import GroupStore
from tests.simulation.run import SimulationFailure, simulate
from tests.simulation.schedule import Schedule, draw


def resume_forgets_the_rows_of_an_open_intent(monkeypatch):
    def resume_cursor(ledger, inputs):
        last = ledger.intent(ledger.last_committed())
        return last.cursor if last else Cursor()

    monkeypatch.setattr(job, "resume_cursor", resume_cursor)


def old_checkpoints_are_pruned_before_the_new_one_is_in_the_ledger(monkeypatch):
    save = Checkpoints.save

    async def prune_and_save(self, step):
        kept = sorted({*self._ledger.checkpoints(), step})[-self._settings.keep :]
        if self._ledger.checkpoints() and not self._settings.keep_best:
            self._prune(kept, 0, None)
        await save(self, step)

    monkeypatch.setattr(Checkpoints, "save", prune_and_save)


def a_replay_uses_the_latest_learning_rate(monkeypatch):
    """The ledger then takes the other weights for rounding, so `audit` alone would pass it."""
    replay_step = StepLoop._replay_step

    def replay_at_latest_rate(self, intent):
        latest = self._ledger.intent(self._ledger.last_logged())
        return replay_step(self, dataclasses.replace(intent, lr=latest.lr))

    monkeypatch.setattr(StepLoop, "_replay_step", replay_at_latest_rate)


def resume_forgets_a_reward_swap(monkeypatch):
    monkeypatch.setattr(job, "resume_reward", lambda ledger, own: own)


def stored_groups_do_not_outlast_the_orchestrator(monkeypatch):
    open_store = GroupStore._open
    monkeypatch.setattr(GroupStore, "_open", lambda self, path: open_store(self, ":memory:"))


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (resume_forgets_the_rows_of_an_open_intent, "G4 is breached"),
        (old_checkpoints_are_pruned_before_the_new_one_is_in_the_ledger, "checkpoint .* is damaged"),
        (a_replay_uses_the_latest_learning_rate, "G1 is breached"),
        (resume_forgets_a_reward_swap, "G7 is breached"),
        (stored_groups_do_not_outlast_the_orchestrator, "G3 is breached"),
    ],
)
def test_the_simulation_finds_that(plant, symptom, monkeypatch):
    plant(monkeypatch)
    simulate(Schedule(0))
    with pytest.raises(SimulationFailure, match=symptom) as found:
        for seed in range(100):
            simulate(draw(seed))
    assert str(found.value).endswith(f"python -m benchmarks.simulation --seed {seed}")
    monkeypatch.undo()
    simulate(draw(seed))
