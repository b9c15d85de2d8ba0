"""Swaps, shadows and failing scorers in running jobs, on fake engines."""

import contextlib
import json
import signal
import statistics

import psutil
import pytest

from oarlock.client import Client
from oarlock_common.errors import InputError
from tests.support.processes import wait_until
from tests.support.soundness import assert_sound

pytestmark = pytest.mark.slow

ENDLESS = ("train.steps=100000", "data.limit=8")
PACE = {"step_s": 0.1}


def write(job, name, base):
    """Every score is from `base` to below `base` + 1, and so shows the code that gave it."""
    source = f"import zlib\ndef score(completion): return {base} + zlib.crc32(completion.encode()) % 999 / 1000"
    (job.folder / name).write_text(source)


def reward(job, *arguments, status=0):
    return job.command("reward", *arguments, "--cluster", "run").finish(status)


def advance(job, command, steps=2):
    goal = job.step() + steps
    command.wait_for(lambda: job.step() >= goal)


def end(job, command, *settings):
    """Stops the endless run, and has the same command end it two steps later."""
    command.process.terminate()
    command.finish(128 + signal.SIGTERM)
    resumed = job.run(*settings, f"train.steps={job.step() + 2}")
    assert_sound(job, job.step())
    return resumed


def bases(job):
    """The code behind the steps' scores, in order, with no repeats. Each step must have one, and each one version."""
    found, versions = [], {}
    for line in job.metrics():
        [base] = {int(sample["reward"]) for sample in job.samples(line["step"])}
        assert versions.setdefault(base, line["reward_version"]) == line["reward_version"]
        found += [base] * (found[-1:] != [base])
    assert len(set(versions.values())) == len(versions)
    return found


@pytest.mark.faults
def test_swaps_survive_a_frozen_replica_an_edit_and_a_dying_orchestrator(job):
    for name, base in (("reward.py", 0), ("b.py", 10), ("c.py", 20)):
        write(job, name, base)
    settings = (*ENDLESS, "rollout.max_staleness=2", "reward.replicas=2", "timeouts.lease_s=3")
    command = job.start(*settings, script=PACE)
    command.wait_for(lambda: job.step() >= 2 and job.service("reward-1")["version"])

    (frozen := psutil.Process(job.pid("reward-1"))).suspend()
    change = Client(job.output).swap_reward(f"{job.folder}/b.py:score")
    command.wait_for(lambda: job.step() > change.from_step)
    around = job.metrics()[change.from_step - 2 : change.from_step]
    assert [line["reward_version"] for line in around] == [change.previous, change.version]

    for point, active in (("swapping", change.version), ("swapped", None)):
        job.faults.at(point, "kill")
        assert "`oarlock reward status` shows whether" in reward(job, "swap", "c.py:score", status=1).stderr
        advance(job, command, 3)
        assert (job.metrics()[-1]["reward_version"] == change.version) == bool(active)

    for name in ("reward.py", "b.py", "c.py"):
        (job.folder / name).write_text("import no_such_module")
    with contextlib.suppress(psutil.NoSuchProcess):
        frozen.kill()
    job.kill("reward-0")
    advance(job, command, 4)
    refusal = reward(job, "swap", "c.py:score", status=2).stderr
    assert "no_such_module" in refusal and "The job keeps the reward score@" in refusal
    assert reward(job, "rollback").stdout.strip() == change.version
    advance(job, command, 3)

    write(job, "reward.py", 0)
    assert "which was swapped in" in end(job, command, *settings).stderr
    reward(job, "rollback")  # With no job running.
    assert "nothing to roll back" in reward(job, "rollback", status=2).stderr
    job.run(*settings, f"train.steps={job.step() + 1}")
    assert bases(job) == [0, 10, 20, 10, 0]
    changes = json.loads(reward(job, "status", "--json").stdout)["changes"]
    assert [each["action"] for each in changes] == ["start", "swap", "swap", "rollback", "rollback"]


def test_each_kind_of_failure_leaves_it_unscored_and_leaves_the_baseline(job):
    (job.folder / "reward.py").write_text(
        "import os, time\n"
        "def score(completion, answer):\n"
        "    with open('calls', 'a+') as calls:\n"
        "        calls.write('x' * (answer == '2'))\n"
        "        turn = calls.tell() * (answer == '2')\n"
        "    time.sleep(1e6 * (turn == 2))\n"
        "    return os._exit(1) if turn == 4 else float('nan') if turn == 6 else turn + len(completion)\n"
        "def each(completions, answer):\n"
        "    return [0] * (len(completions) - (answer[0] == '3'))\n"
    )
    parts = "reward.use=[reward.py:score, reward.py:each]"
    job.run(parts, "data.shuffle=false", "rollout.group_size=8", "reward.timeout_s=2", "train.steps=2")
    mixed, short = ([sample for sample in job.samples(1) if sample["row"] == row] for row in (0, 1))
    assert [sample["reward_error"] for sample in mixed if sample["reward"] is None] == [
        "score failed: timed out after 2 s",
        "score failed: its worker exited with status 1",
        "score returned nan, not a finite number or a dict with one under 'score'",
    ]
    scores = [sample["reward"] for sample in mixed if sample["reward"] is not None]
    mean, spread = statistics.mean(scores), statistics.stdev(scores) + 1e-6
    expected = [0 if sample["reward"] is None else (sample["reward"] - mean) / spread for sample in mixed]
    assert [sample["advantage"] for sample in mixed] == pytest.approx(expected)
    assert {(s["reward"], s["advantage"], s["reward_error"]) for s in short} == {
        (None, 0, "each returned 7 score(s) for 8 completion(s)")
    }
    assert [line["no_verdict"] for line in job.metrics()] == [11 / 32, 0]
    assert_sound(job, 2)


@pytest.mark.faults
def test_an_http_outage_holds_the_job_until_it_ends_or_is_swapped_away(job, http_server):
    def up(body):
        return {"rewards": [len(query) % 7 / 7 + index / 100 for index, query in enumerate(body["query"])]}

    def held():
        http_server.answer = lambda _: (500, b"on fire", {})
        command.wait_for(lambda: "HTTP 500: on fire" in job.waiting_for())
        step, calls, generated = job.step(), len(http_server.requests), len(job.journal("generate"))
        wait_until(lambda: len(http_server.requests) > calls + 4)
        assert (job.step(), len(job.journal("generate"))) == (step, generated)

    http_server.answer = up
    settings = (*ENDLESS, f"reward.use={http_server.url}", "reward.options.attempts=1", "rollout.replace_tied=2")
    command = job.start(*settings, "reward.max_failure_share=0", script=PACE)
    advance(job, command)
    held()
    http_server.answer = up
    advance(job, command)
    held()
    reward(job, "swap", "reward.py:score")
    advance(job, command)
    end(job, command, *settings)
    assert {(line["no_verdict"], line["replaced_groups"], line["samples"]) for line in job.metrics()} == {(0, 0, 16)}


@pytest.mark.faults
def test_a_shadow_is_compared_but_never_trained_on_and_never_holds_the_job(job):
    write(job, "reward.py", 0)
    write(job, "b.py", 10)
    (job.folder / "bad.py").write_text(
        "import os, time\n"
        "def raises(completion): return 1 / 0\n"
        "def hangs(completion): return time.sleep(1e6 * os.path.exists('hang')) or 1\n"
    )
    settings = (*ENDLESS, "reward.timeout_s=600", "data.eval=test.jsonl")
    command = job.start(*settings, script=PACE)
    advance(job, command)
    client = Client(job.output)
    with pytest.raises(InputError, match=r"gave no score for 4 of 4 completions: raises raised ZeroDivisionError"):
        client.swap_reward(f"{job.folder}/bad.py:raises")
    reward(job, "shadow", "bad.py:hangs")
    (job.folder / "hang").touch()
    advance(job, command, 6)

    candidate = reward(job, "shadow", "b.py:score").stdout.strip()
    job.kill("orchestrator")
    advance(job, command, 6)
    found = wait_until(lambda: json.loads(reward(job, "status", "--json").stdout)["comparison"])
    assert (found["candidate"], found["samples"], found["agreement"]) == (candidate, 16 * found["steps"], 0)
    assert (found["mean_gap"], found["correlation"], found["ranked_alike"]) == pytest.approx((10, 1, 1))
    assert "The largest disagreements" in reward(job, "status").stdout and bases(job) == [0]

    assert reward(job, "swap", "b.py:score").stdout.strip() == candidate
    assert Client(job.output).rewards()["shadow"] is None
    advance(job, command, 3)
    results = end(job, command, *settings).stdout
    assert bases(job) == [0, 10] and "at step 0" not in results  # That evaluation had the other reward.


@pytest.mark.faults
def test_a_reward_replica_joins_with_the_swapped_reward_and_drains_its_episodes(job):
    (job.folder / "tool.py").write_text(
        "import os, time\n"
        "class Tool:\n"
        "    def reset(self): pass\n"
        "    def step(self, text): return time.sleep(0.01) or {'feedback': str(os.getpid())}\n"  # No replay matches.
    )
    (job.folder / "b.py").write_text("import os\ndef score(): return {'score': 10, 'service': os.getppid()}")
    write(job, "reward.py", 0)
    settings = (*ENDLESS, "environment.use=tool.py", "environment.max_turns=3", "rollout.max_staleness=1")
    command = job.start(*settings, script={"answer": [7, 1]})
    advance(job, command)
    reward(job, "swap", "b.py")
    job.command("scale", "reward", "2", "--cluster", "run").finish()
    second = job.pid("reward-1")
    command.wait_for(lambda: ("service", second) in [p for s in job.samples(job.step() - 1) for p in s["reward_parts"]])
    job.command("scale", "reward", "1", "--cluster", "run").finish()
    command.wait_for(lambda: not psutil.pid_exists(second))
    advance(job, command)
    assert "gets no more work" not in command.stderr
    end(job, command, *settings)
    assert bases(job) == [0, 10] and {line["no_verdict"] for line in job.metrics()} == {0}
