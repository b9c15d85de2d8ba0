"""The limits that a job holds its replicas to, on the probe and on the tokens that it trains."""

import asyncio

import pytest

from oarlock.orchestrator.workers.verification import Verifications
from oarlock.records.run_folder import RunFolder
from oarlock.state.ledger import Ledger
from oarlock.tools.audit.records import Breach
from oarlock.tools.audit.run import audit
from oarlock_common.weight_sync.probes import ON_LONG_PROBE, probe_gaps
from oarlock_learner.service.probe import probe_ids_at
from oarlock_protos.v1.rollout_pb2 import Verification
from tests.support.settings import make_settings


@pytest.fixture
def started(tmp_path):
    """Returns a function that gives the records of a bf16 job, as each start of its orchestrator reads them."""
    folder = RunFolder(tmp_path)
    folder.ledger.parent.mkdir()
    ledger = Ledger(folder.ledger)
    settings = make_settings(output_dir=str(tmp_path), learner={"dtype": "bf16"}, rollout={"dtype": "bf16"})
    yield lambda: Verifications(ledger, settings)
    ledger.close()


def passes(verifications, gaps):
    for step, gap in enumerate(gaps):
        asyncio.run(verifications.record_pass("rollout-0", Verification(version={"step": step}, gap=gap, limit=0.25)))
    return verifications


@pytest.mark.parametrize("gaps, limit", [([0.013, 0.2], 0.08), ([0.2, 0.03], 0.12), ([0.2, 0.2], 0.25)])
def test_a_faulty_first_sync_does_not_loosen_the_limit(started, gaps, limit):
    assert passes(started(), gaps).job_limit == pytest.approx(limit)
    assert started().job_limit == pytest.approx(limit)


def test_a_gap_that_lasts_is_held_to_the_jobs_limit_on_any_replica_after_any_restart(started):
    passes(started(), [0.013, 0.097, 0.158])
    assert [started().limit_for(name, 3) for name in ("rollout-0", "a new one")] == [0.08, 0.08]


def test_one_noisy_reading_is_let_pass(started):
    assert passes(started(), [0.013, 0.097, 0.02, 0.1]).limit_for("rollout-0", 4) == 0.25


def test_a_failure_counts_against_a_replica_through_restarts_and_sound_syncs(started):
    passes(started(), [0.013]).record_failure("rollout-0", 1, "a reason")
    later = passes(started(), [0.013, 0.013, 0.013])
    assert (later.failures("rollout-0", 3), later.limit_for("rollout-0", 3)) == (1, 0.08)
    assert (later.failures("rollout-1", 3), later.failures("rollout-0", 21)) == (0, 0)


def test_a_replica_that_comes_back_under_another_name_keeps_the_jobs_limit(started):
    passes(started(), [0.013]).record_failure("rollout-1", 1, "a reason")
    assert [started().limit_for(name, 2) for name in ("rollout-0", "a new one")] == [0.25, 0.08]
    assert started().limit_for("a new one", 21) == 0.25


def test_only_a_long_probe_clears_a_failed_one_through_restarts(started):
    reason = f"It disagrees {ON_LONG_PROBE}."
    started().record_failure("rollout-0", 0, reason)
    passes(started(), [0.013, 0.013])
    assert [started().long_probe_fault(name) for name in ("rollout-0", "rollout-1")] == [reason, None]
    asyncio.run(started().record_pass("rollout-0", Verification(version={"step": 20}, limit=0.25, long_limit=0.5)))
    assert started().long_probe_fault("rollout-0") is None


@pytest.mark.parametrize("staleness, steps", [(0, [20]), (2, [20, 21, 22])])
def test_long_probes_last_as_far_as_the_learner_can_run_ahead(staleness, steps):
    settings = make_settings().with_values({"rollout.max_staleness": staleness, "data.max_length": 256})
    assert [step for step in range(10, 30) if len(probe_ids_at(step, range(30), settings)) > 30] == steps


def test_a_fault_at_late_positions_is_not_averaged_away():
    assert probe_gaps([0.0] * (31 + 7 * 64) + [1.0] * 64) == (0, 1)
    assert probe_gaps([0.0] * 30 + [float("nan")])[0] == float("inf")


@pytest.mark.slow
@pytest.mark.faults
def test_g6_a_logprob_gap_out_of_range_stops_the_job_until_the_user_accepts_it(job):
    script = {"gaps": {"1": 0.001, "2": 0.9, "3": 0.9}}
    stopped = job.run("learner.dtype=bf16", script=script, status=1)
    assert "In step 2, logprob_gap is 0.9, over its limit" in stopped.stderr and "max_logprob_gap" in stopped.stderr
    again = job.run("learner.dtype=bf16", script=script, status=1)
    assert "In step 2, logprob_gap is 0.9" in again.stderr and job.step() == 2
    with pytest.raises(Breach, match=r"G6.*in step 2, logprob_gap is 0.9"):
        audit(RunFolder(job.output))
    job.run("learner.dtype=bf16", "rollout.max_logprob_gap=1", script=script)
    assert audit(RunFolder(job.output)).steps == 3
