"""Each service on a host of its own, over TLS, through partitions that heal."""

import json

import pytest

from tests.support.jobs import Job
from tests.support.network import Network
from tests.support.processes import wait_until
from tests.support.soundness import assert_records_sound, assert_sound, has_unbroken_weights

pytestmark = [pytest.mark.slow, pytest.mark.faults]


@pytest.mark.parametrize("fake", [True, False], ids=["fake engines", "real engines"])
def test_a_job_outlasts_the_partition_of_each_role(tmp_path, tiny_model, processes, fake):
    job, workers = Job(tmp_path, tiny_model(), processes, fake), ["learner", "rollout", "reward"]
    job.command("credentials", "keys").finish()
    with Network("orchestrator", "user", *workers) as network:
        cluster = f"{network.address('orchestrator')}:7400"

        def serve(role, *flags):
            flags = (*flags, "--id", role, "--host", network.address(role), "--credentials", "keys/service")
            return job.command("service", role, *flags, wrapper=network.on(role))

        def ask(*arguments, keys="keys/submit"):
            return job.command(*arguments, "--cluster", cluster, "--credentials", keys, wrapper=network.on("user"))

        def states():
            return {s["id"]: s["state"] for s in json.loads(ask("status", "--json").finish().stdout)["services"]}

        orchestrator = serve("orchestrator", "--port", 7400, "--state-dir", "cluster", "--lease-s", 4)
        services = [serve(role, "--cluster", cluster) for role in workers]
        orchestrator.wait_for(lambda: "Orchestrator at" in orchestrator.stderr)
        assert "needs the submit credential" in ask("submit", "job.yaml", keys="keys/read").finish(2).stderr
        holds = [job.faults.at("logged", "hold", step=step) for step in (2, 4, 6, 8)]
        # These hosts share their memory, as real ones would not.
        settings = ("train.steps=9", "train.lr=0.003", "rollout.max_staleness=1", "rollout.shared_memory=false")
        submitted = ask("submit", "job.yaml", *settings).finish()
        for hold, host in zip(holds, [*workers, "orchestrator"], strict=True):
            hold.wait()
            said = orchestrator.stderr.count("has been silent for 4 s")
            network.cut_off(host)
            hold.release()
            wait_until(lambda said=said: orchestrator.stderr.count("has been silent for 4 s") > said)
            assert host == "orchestrator" or states()[host] == "lost"
            network.connect(host)
        assert "model after step 9" in ask("logs", submitted.stdout.strip(), "--follow").finish().stdout
        assert orchestrator.stderr.count("still holds step") == 2  # No partition cost the learner its ranks.
        for command in (orchestrator, *services):
            command.process.terminate()
        wait_until(lambda: not processes.alive(), 60)
    if fake:
        assert_sound(job, 9)
    else:
        assert_records_sound(job, 9)
        assert has_unbroken_weights(processes, job.output)
