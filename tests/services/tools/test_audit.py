"""`oarlock audit`, fed a real run's records with one thing damaged."""

import json
import shutil
import sqlite3
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oarlock.records.run_folder import RunFolder
from oarlock.tools.audit.records import Breach
from oarlock.tools.audit.run import audit
from oarlock_common.files import hash_file
from tests.support.jobs import Job
from tests.support.processes import Processes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def original(tmp_path_factory, tiny_model):
    """Five steps, with checkpoints of steps 2 and 4, and step 6 logged but not committed."""
    with Processes() as processes:
        job = Job(tmp_path_factory.mktemp("audit"), tiny_model(), processes, fake=True)
        job.run("train.steps=9", "checkpoint.every=2", "recovery.attempts=1", script={"crash_at": 6}, status=1)
    return job.output


@pytest.fixture
def run(original, tmp_path):
    return RunFolder(shutil.copytree(original, tmp_path / "copy"))


def sql(query, *arguments):
    def damage(run):
        with closing(sqlite3.connect(run.ledger)) as db, db:
            assert db.execute(query, arguments).rowcount

    return damage


def lines(change):
    return lambda run: run.metrics.write_text("".join(change(run.metrics.read_text().splitlines(keepends=True))))


def samples(change, rehash=True):
    """With `rehash`, as if the orchestrator had logged the wrong batch itself."""

    def damage(run):
        table = pq.read_table(run.samples(2))
        rows = table.to_pylist()
        change(rows)
        pq.write_table(pa.Table.from_pylist(rows, table.schema), run.samples(2))
        if rehash:
            sql("UPDATE steps SET batch_hash = ? WHERE step = 2", hash_file(run.samples(2)))(run)

    return damage


def first(**changes):
    return samples(lambda rows: rows[0].update({key: change(rows[0][key]) for key, change in changes.items()}))


def swap_checkpoints(run):
    shutil.rmtree(run.checkpoint(4))
    shutil.copytree(run.checkpoint(2), run.checkpoint(4))


def change_reward_version(run):
    metrics = json.loads(run.metrics.read_text().splitlines()[1]) | {"reward_version": "other"}
    sql("UPDATE steps SET metrics = ? WHERE step = 2", json.dumps(metrics))(run)
    lines(lambda old: [old[0], json.dumps(metrics) + "\n", *old[2:]])(run)


DAMAGE = {
    "G1.*ledger .* is damaged": lambda run: run.ledger.write_bytes(run.ledger.read_bytes()[:5000]),
    "G1.*step 3 is missing": sql("DELETE FROM steps WHERE step = 3"),
    "G1.*step 3 is not committed": sql("UPDATE steps SET metrics = NULL WHERE step = 3"),
    "G1.*another number or rate": sql("UPDATE steps SET lr = 1 WHERE step = 3"),
    "G1.*step 6 was exported": sql("INSERT INTO exports VALUES (6)"),
    "G1.*line 3 of": lines(lambda old: [*old[:2], old[1], *old[2:]]),
    "G1.*line 6 of": lines(lambda old: [*old, old[-1]]),
    "G1.*line 1 of": lines(lambda old: ["not JSON\n", *old[1:]]),
    "G1.*no line for step 4": lines(lambda old: old[:3]),
    "G1.*not the batch that was trained": samples(lambda rows: rows[0].update(completion="x"), rehash=False),
    "G1.*cannot be read as the samples": lambda run: run.samples(1).write_bytes(b"PAR1"),
    "G2.*batch of step 5 is missing": lambda run: run.batch(5).unlink(),
    "G2.*logged for step 6": lambda run: shutil.copy(run.batch(5), run.batch(6)),
    "G4.*used twice in epoch 0": sql("UPDATE steps SET rows = (SELECT rows FROM steps WHERE step = 1) WHERE step = 2"),
    "G4.*passed 8 rows and used 7": sql("UPDATE steps SET rows = json_remove(rows, '$[0]') WHERE step = 2"),
    "G4.*passed 10 rows and used 8": sql("UPDATE steps SET cursor_epoch = 1, cursor_offset = 0 WHERE step = 2"),
    "G4.*no recorded reason": sql("UPDATE steps SET skipped = rows, rows = '[]' WHERE step = 2"),
    "G4.*not of the rows": first(row=lambda _: 99),
    "G4.*counts 16 samples, and has 15": samples(list.pop),
    "G4.*4 different samples": samples(lambda rows: rows[0].update(rows[1])),
    "G5.*version 0, and max_staleness is 0": first(versions=lambda old: [0, *old[1:]]),
    "G5.*version 2": first(versions=lambda old: [2, *old[1:]]),
    "G5.*lacks a version": first(versions=lambda old: old[1:]),
    "G6.*never had at step 1": first(weights=lambda _: ["1:abc"]),
    "G6.*did not name": first(weights=lambda _: []),
    "G6.*rollout-0, which was not verified at step 1": sql("DELETE FROM events WHERE kind = 'verified' AND step = 1"),
    "G6.*accepted at step 2 with a gap of 0.3": sql(
        "UPDATE events SET detail = json_set(detail, '$.gap', 0.3) WHERE kind = 'verified' AND step = 2"
    ),
    "G7.*records the reward other": change_reward_version,
    "G7.*has the advantage": first(reward=lambda _: None),
    "G7.*its group's rewards give": first(advantage=lambda old: -old),
    "G8.*weights has changed": lambda run: (run.checkpoint(2) / "weights").write_bytes(b"x"),
    "G8.*is damaged": lambda run: shutil.rmtree(run.checkpoint(4)),
    "G8.*does not hold the weights of step 4": swap_checkpoints,
    "G8.*step 6, which is not committed": sql("INSERT INTO checkpoints VALUES (6)"),
}


@pytest.mark.parametrize("breach", DAMAGE)
def test_damage_is_named(run, breach):
    DAMAGE[breach](run)
    with pytest.raises(Breach, match=breach):
        audit(run)


def test_what_a_crash_or_retention_leaves_is_no_breach(run):
    run.metrics.write_text(run.metrics.read_text()[:-20])
    run.samples(1).unlink()
    found = audit(run)
    assert (found.steps, found.rows, found.steps_with_samples, found.checkpoints) == (5, 18, 5, 2)


def test_the_command_exits_0_1_or_2(run, processes):
    assert "No breach in 5 step(s)" in processes.oarlock("audit", run.root).finish().stdout
    run.batch(5).unlink()
    assert "G2 is breached: the batch of step 5" in processes.oarlock("audit", run.root).finish(1).stderr
    assert "is not a run folder" in processes.oarlock("audit", run.root.parent).finish(2).stderr
