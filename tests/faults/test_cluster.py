"""A standing cluster and its queue, through the real commands on fake engines."""

import json
import os
import signal
import socket

import psutil
import pytest
import yaml

from oarlock.client import Client
from oarlock.launch.standing import supervisor_pid
from oarlock_common.errors import InputError
from oarlock_protos.v1.rollout_pb2 import ReceiveWeightsRequest
from tests.support.processes import wait_until
from tests.support.soundness import assert_sound
from tests.support.standing import submit, up

pytestmark = pytest.mark.slow


def states(client):
    return {job.id: job.state for job in client.jobs()}


def test_a_job_is_queued_paused_resumed_and_carried_through_down_and_up(job, processes):
    assert "No cluster is up" in job.command("jobs").finish(1).stderr
    address = job.command("up").finish().stdout.strip()
    job.cluster = job.folder / "state-home" / "oarlock" / "cluster"
    client = Client(job.cluster)
    assert job.command("up").finish().stdout.strip() == address
    second, fourth = (job.faults.at("training", "hold", step=step) for step in (2, 4))
    assert submit(job, "train.steps=5") == "run"
    assert "already has the output_dir" in job.command("submit", "job.yaml").finish(2).stderr
    assert submit(job, "output_dir=other/run") == "run-2"
    second.wait()
    assert (client.job("run-2").state, client.job("run-2").waiting_for) == ("queued", "a free learner service")
    assert "Say which job" in job.command("cancel").finish(2).stderr
    assert "is cancelled" in job.command("cancel", "run-2", "--cluster", address).finish().stderr

    pausing = job.command("pause", "--cluster", "run")
    wait_until(lambda: "taking a checkpoint" in "".join(client.logs("run")))
    second.release()
    assert "is paused at step 2" in pausing.finish().stderr
    assert os.listdir(job.output / "checkpoints") == ["step-000002"]
    wait_until(lambda: {service.job for service in client.services()} == {None})
    (job.folder / "reward.py").write_text("The job keeps the code that it was submitted with.")
    job.command("resume", "--job", "run").finish()

    fourth.wait()
    stopping = job.command("down")
    wait_until(lambda: (job.output / "logs" / "orchestrator.log").read_text().count("taking a checkpoint") == 2)
    fourth.release()
    stopping.finish()
    wait_until(lambda: not processes.alive(), 30)
    assert job.step() == 4
    job.command("up").finish()
    assert "model after step 5" in job.command("logs", "run", "--follow").finish().stdout
    listed = json.loads(job.command("jobs", "--json").finish().stdout)
    assert [(entry["id"], entry["state"], entry["step"]) for entry in listed] == [
        ("run", "done", 5),
        ("run-2", "cancelled", 0),
    ]
    assert "Registered" in job.command("logs", "--service", "learner-0").finish().stdout
    assert "There is no log of '../../x'" in job.command("logs", "--service", "../../x").finish(2).stderr
    job.command("down").finish()
    assert [entry["step"] for entry in job.journal("train")] == [1, 2, 3, 4, 5]
    assert_sound(job, 5)


@pytest.mark.faults
def test_a_batch_that_always_crashes_fails_its_job_by_name_and_the_next_job_runs(job):
    client = up(job, script={"crash_at": 2})
    failing = job.command("submit", "job.yaml", "data.shuffle=false", "output_dir=doomed", "--wait")
    wait_until(client.jobs)
    submit(job, "output_dir=orphan", "model=doomed")
    submit(job, "seed=1")
    message = failing.finish(1).stderr
    assert "failed 3 time(s) in step 2. learner-0: rank 0 exited with status 3" in message
    assert "rows, from 0: 4, 5, 6, 7." in message
    assert client.wait("run").state == "done"
    assert "result of job doomed, which is failed" in client.job("orphan").error
    assert (
        "does not exist"
        in job.command("submit", "job.yaml", "output_dir=x", "data.train=no.jsonl", "--wait").finish(2).stderr
    )
    assert_sound(job, 3)


@pytest.mark.faults
def test_jobs_on_different_models_share_a_cluster_side_by_side(job, tiny_model, monkeypatch):
    client = up(job, learners=2, rollout=4, reward=2)
    holds = [job.faults.at("training", "hold", step=2) for _ in range(2)]
    monkeypatch.chdir(job.folder)
    tree = yaml.safe_load((job.folder / "job.yaml").read_text())
    client.submit("job.yaml", ["rollout.replicas=3"])
    holds[0].wait()
    other = client.submit(tree | {"output_dir": "other", "model": str(tiny_model("qwen2"))})
    holds[1].wait()
    wait_until(lambda: sorted(s.job or "" for s in client.services() if s.role == "rollout") == ["other", *["run"] * 3])
    with pytest.raises(TimeoutError):
        client.wait(other.id, timeout_s=0)
    with pytest.raises(InputError, match="no job 'absent'"):
        client.pause("absent")

    os.kill(job.pid("orchestrator"), signal.SIGKILL)
    for hold in holds:
        hold.release()
    assert [client.wait(name).state for name in ("run", "other")] == ["done", "done"]
    assert len(job.journal("load")) == 2  # Each job took its own learner back.
    assert "step 3/3" in "".join(client.logs("other")) and "".join(client.logs("other")).count("step 1/3") == 1
    assert_sound(job, 3)
    assert_sound(job, 3, "other")


@pytest.mark.faults
def test_the_cluster_outlives_its_terminal_and_its_supervisor(job, processes):
    client = up(job)
    held = job.faults.at("training", "hold", step=2)
    submit(job)
    held.wait()
    address = client.services()[0].address
    supervisor = psutil.Process(supervisor_pid(job.cluster))
    assert supervisor.terminal() is None and os.getsid(supervisor.pid) == supervisor.ppid()
    supervisor.kill()
    assert Client(address).wait().state == "done"
    job.command("down").finish()
    wait_until(lambda: not processes.alive(), 30)
    assert_sound(job, 3)


@pytest.mark.faults
@pytest.mark.parametrize("shared", [False, True], ids=["network", "shared_memory"])
def test_nothing_of_a_cancelled_job_reaches_the_next(job, by_hand, tiny_model, shared):
    client = up(job, learners=0, rollout=0)
    learner, replica = by_hand.relay(), by_hand.relay()
    by_hand.start("learner-0", via=learner)
    by_hand.start("rollout-0", via=replica)
    host, port = client.services()[0].metrics_url.split("/")[2].split(":")
    stalled = [by_hand.enter_context(socket.create_connection((host, int(port)))) for _ in range(2)]
    stalled[0].sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
    third = job.faults.at("training", "hold", step=3)
    submit(job, "output_dir=a", "checkpoint.every=2", "train.steps=9", "seed=1", f"rollout.shared_memory={shared}")
    reader = job.command("logs", "a", "--follow")
    third.wait()
    wait_until(lambda: reader.stdout)
    reader.process.send_signal(signal.SIGSTOP)
    # Over the network, a first call only asks what the replica has at hand.
    receiving = replica.hold("ReceiveWeights", lambda raw: shared or ReceiveWeightsRequest.FromString(raw).transfer.id)
    late = [receiving, *([] if shared else [learner.hold("Publish")])]
    third.release()
    for call in late:
        call.wait()
    job.command("cancel", "a").finish()

    third = job.faults.at("training", "hold", step=3)
    submit(job, f"model={tiny_model('qwen2')}", "train.steps=5")
    third.wait()
    assert all("FAILED_PRECONDITION" in call.deliver() for call in late)
    third.release()
    assert client.wait("run").state == "done" and states(client)["a"] == "cancelled"
    assert_sound(job, 5)
    assert "1 checkpoint(s)" in job.command("audit", "a").finish().stdout


@pytest.mark.parametrize(
    "text, message",
    [
        ("replicas: 2", "replicas is not a cluster setting"),
        ("rollout: many", "rollout should be a valid integer"),
        ("host: 0.0.0.0", "without credentials"),
        ("credentials: nowhere", "nowhere/token"),
    ],
)
def test_a_bad_cluster_file_is_refused_before_anything_starts(job, processes, text, message):
    (job.folder / "cluster.yaml").write_text(text)
    assert message in job.command("up", "cluster.yaml").finish(2).stderr and not processes.alive()


@pytest.mark.faults
def test_a_busy_port_is_named(job, processes):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        (job.folder / "cluster.yaml").write_text(f"port: {busy.getsockname()[1]}")
        assert "it is in use" in job.command("up", "cluster.yaml").finish(2).stderr
    assert not processes.alive()
