"""Runs that the first release wrote (scripts/first_release_runs.py) resume with no flag, and audit clean.

Each is unpacked in another place than it was made in, as if its user had moved the folder.
"""

import contextlib
import fcntl
import json
from pathlib import Path

import pytest
import yaml
from safetensors import safe_open

from oarlock.client import Client
from oarlock.jobs.job_file import load_job
from oarlock.jobs.scorers import scorer_of
from oarlock.orchestrator.sources.inputs import read_inputs
from oarlock.records.run_folder import RunFolder
from oarlock.state import first_release
from oarlock.state.job_queue import JobQueue
from oarlock.state.resume import check_resume, stored_settings, with_stored_defaults
from oarlock.state.store import RunStore
from oarlock.tools.audit.run import audit
from oarlock.tools.fork import fork_run
from oarlock_common.errors import InputError
from tests.support.jobs import read_jsonl

RUNS = ("sft", "grpo", "ppo", "dpo", "lora")
MADE_IN = Path("/tmp/oarlock-first-release")


def check(run, given):
    """Does what the orchestrator does before it loads a model, and returns the settings that the run goes on with."""
    with contextlib.closing(RunStore(run)) as store:
        stored, fingerprints = store.ledger.settings()
        inputs = read_inputs(with_stored_defaults(stored, given), scorer_of(given), store.ledger.started)
        check_resume(store.ledger, inputs.settings, inputs.fingerprints, allow_changes=False)
        assert {name: inputs.fingerprints[name] for name in fingerprints} == fingerprints
        store.begin(inputs.settings, inputs.fingerprints, inputs.train.dropped, inputs.scorer)
        assert store.comparable_evaluations() == store.ledger.evaluations()
        assert all(store.batches.read(i.step, i.batch_hash) for i in steps_after_the_checkpoint(store.ledger))
    return inputs.settings


def steps_after_the_checkpoint(ledger):
    return [ledger.intent(step) for step in range(ledger.checkpoints()[-1] + 1, ledger.last_logged() + 1)]


def changed_since(before, after):
    """The names of the first release's optional settings that differ between two stored trees."""

    def value(tree, name):
        section, _, key = name.rpartition(".")
        return (tree.get(section) or {}).get(key) if section else tree[key]

    return {name for name in first_release.defaults() if value(before, name) != value(after, name)} - {"data.eval"}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_passes_the_checks_and_keeps_its_defaults_at_every_resume(unpack, name):
    run = RunFolder(unpack(name) / "run")
    before = stored_settings(run)
    assert audit(run).steps == (2 if name in ("ppo", "lora") else 3)
    for _ in range(2):
        settings = check(run, load_job(Path("job.yaml")))
        assert changed_since(before, stored_settings(run)) == set()
        assert (settings.checkpoint.every_s, settings.timeouts.step_s) == (0, 7200)
    audit(run)


@pytest.mark.parametrize("name", RUNS)
def test_a_runs_own_job_file_resumes_it(unpack, name):
    folder = unpack(name)
    run = RunFolder(folder / "run")
    run.job_file.write_text(run.job_file.read_text().replace(str(MADE_IN / name), str(folder)))
    before = stored_settings(run)
    check(run, load_job(run.job_file))
    assert changed_since(before, stored_settings(run)) == set()


def test_a_setting_that_is_removed_or_an_override_of_the_model_is_a_change(unpack):
    run = RunFolder(unpack("grpo") / "run")
    with pytest.raises(InputError, match=r"model_overrides: \{\} -> \{'rms_norm_eps': 0.5\}"):
        check(run, load_job(Path("job.yaml"), ["model_overrides={rms_norm_eps: 0.5}"]))
    tree = yaml.safe_load(Path("job.yaml").read_text())
    del tree["train"]["lr"]
    Path("job.yaml").write_text(yaml.safe_dump(tree))
    with pytest.raises(InputError, match=r"train.lr: 0.01 -> 1e-06"):
        check(run, load_job(Path("job.yaml")))


def test_an_override_of_the_model_sets_its_context(unpack):
    unpack("sft")
    given = load_job(Path("job.yaml"), ["output_dir=new", "model_overrides={max_position_embeddings: 64}"])
    assert read_inputs(given, scorer_of(given), None).settings.data.max_length == 64


def test_a_fork_of_an_old_run_goes_on_as_that_run_would(unpack):
    run = RunFolder(unpack("grpo") / "run")
    assert fork_run(run, Path("fork").absolute(), 1) == 1
    forked = load_job(RunFolder(Path("fork")).job_file)
    assert {name: forked.value_of(name) for name in first_release.BEFORE_IT_EXISTED} == first_release.BEFORE_IT_EXISTED
    assert audit(RunFolder(Path("fork"))).steps == 1


def test_a_clusters_queue_opens_with_its_jobs(unpack):
    folder = unpack("cluster")
    queue = JobQueue(folder / "cluster/state/queue.sqlite")
    assert queue.term.number == 2
    assert [(job.id, job.state, job.step) for job in queue.jobs.values()] == [
        ("done", "done", 1),
        ("paused", "paused", 2),
        ("queued", "queued", 0),
    ]
    paused, queued = queue.jobs["paused"].settings, queue.jobs["queued"].settings
    assert "train.weight_decay" in paused.unset and "train.lr" not in paused.unset
    assert not {"train.weight_decay", "learner.ranks", "checkpoint.every_s"} & queued.unset
    moved = {"model": str(folder / "model"), "output_dir": str(folder / "paused")}
    check(RunFolder(folder / "paused"), paused.with_values(moved | {"data.train": str(folder / "train.jsonl")}))
    assert [audit(RunFolder(folder / name)).steps for name in ("done", "paused")] == [1, 2]


def assert_goes_on_as_the_first_release_did(run, expected, names, tolerance):
    """Later steps depend on the replayed one, and so on the checkpoint's weights and optimizer state."""
    found = read_jsonl(run.metrics)
    assert [line["step"] for line in found] == [1, 2, 3, 4, 5]
    for ours, theirs in zip(found, expected, strict=False):
        assert theirs.keys() <= ours.keys()
        assert {name: ours[name] for name in names} == pytest.approx({n: theirs[n] for n in names}, rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "figures", "tolerance", "through_step"),
    [
        ("sft", ("loss", "grad_norm"), 0.03, 5),
        pytest.param("dpo", ("loss", "grad_norm"), 1e-4, 5, marks=pytest.mark.long),
        pytest.param("lora", ("loss", "grad_norm"), 1e-4, 5, marks=pytest.mark.long),
        pytest.param("grpo", ("reward", "kl", "grad_norm"), 1e-3, 5, marks=pytest.mark.long),
        # In bf16, rounding may change what is sampled after the step that was already logged.
        pytest.param("ppo", ("critic_loss", "grad_norm"), 0.05, 3, marks=pytest.mark.long),
    ],
)
def test_the_same_command_resumes_a_run(unpack, processes, name, figures, tolerance, through_step):
    folder = unpack(name)
    run = RunFolder(folder / "run")
    before, evaluations = stored_settings(run), read_jsonl(run.evaluations)
    said = processes.oarlock("run", "job.yaml", cwd=folder).finish().stderr
    assert "Loading the checkpoint of step 2" in said and "From step" not in said
    assert ("Replaying step 3" in said) == (name not in ("ppo", "lora"))
    expected = read_jsonl(folder / "expected.jsonl")[:through_step]
    assert_goes_on_as_the_first_release_did(run, expected, figures, tolerance)
    assert audit(run).steps == 5
    assert changed_since(before, stored_settings(run)) == set()
    assert read_jsonl(run.evaluations)[: len(evaluations)] == evaluations
    assert len({line["setup"] for line in read_jsonl(run.evaluations)}) == bool(evaluations)
    with safe_open(run.model / "model.safetensors", "np") as ours, safe_open("model/model.safetensors", "np") as base:
        assert set(ours.keys()) == set(base.keys())
    if name == "grpo":
        assert run.best_checkpoint.resolve() == run.checkpoint(1) and run.checkpoint(1).is_dir()


@contextlib.contextmanager
def linked_from_where_it_was(folder):
    """A queue has its jobs' absolute paths, so whoever moves their folders leaves a link behind."""
    MADE_IN.mkdir(exist_ok=True)
    with (MADE_IN / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (link := MADE_IN / folder.name).unlink(missing_ok=True)
        link.symlink_to(folder)
        try:
            yield
        finally:
            link.unlink()


@pytest.mark.long
@pytest.mark.slow
def test_a_cluster_comes_up_and_finishes_its_paused_and_queued_jobs(unpack, processes):
    folder = unpack("cluster")
    before = stored_settings(RunFolder(folder / "paused"))

    def oarlock(*arguments):
        return processes.oarlock(*arguments, cwd=folder, env={"OARLOCK_CLUSTER": "cluster"}).finish()

    with linked_from_where_it_was(folder):
        oarlock("up", "cluster.yaml")
        oarlock("resume", "paused")
        with Client(folder / "cluster") as client:
            client.wait("queued", timeout_s=300)
        jobs = json.loads(oarlock("status", "--json").stdout)["jobs"]
        oarlock("down")
    assert [(job["id"], job["state"], job["step"]) for job in jobs] == [
        ("done", "done", 1),
        ("paused", "done", 5),
        ("queued", "done", 1),
    ]
    assert [audit(RunFolder(folder / name)).steps for name in ("paused", "queued")] == [5, 1]
    assert changed_since(before, stored_settings(RunFolder(folder / "paused"))) == set()
