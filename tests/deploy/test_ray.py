"""Oarlock on a real Ray cluster of several nodes."""

import json
import os
import signal

import pytest
import yaml

from oarlock_common.process.devices import cpu_cores
from oarlock_common.serving.network import free_port
from tests.support.processes import FAKE_ENGINES, wait_until
from tests.support.ray_nodes import RAY, RayNodes
from tests.support.soundness import assert_records_sound, assert_sound, has_unbroken_weights

pytestmark = pytest.mark.slow

FLAGS = ("--cluster", "cluster", "--credentials", "keys")
NO_DASHBOARD = "--include-dashboard=false"


def write_cluster(job, **settings):
    job.command("credentials", "keys").finish()
    own = {"ray": "auto", "state_dir": str(job.folder / "cluster"), "credentials": str(job.folder / "keys")}
    (job.folder / "cluster.yaml").write_text(yaml.safe_dump(own | {"lease_s": 10, "cpus_per_reward": 0} | settings))


def test_services_outlive_the_client_get_their_gpus_from_ray_and_are_started_again(job, processes):
    write_cluster(job, cpus_per_replica=0)
    gates = [job.faults.at("training", "hold", step=step) for step in (2, 4)]
    run, flags = ("run", "job.yaml", "train.steps=5"), ("--cluster", "run", "--credentials", "keys")
    with RayNodes(job, processes, FAKE_ENGINES | job.faults.environment) as ray:
        ray.start("head", NO_DASHBOARD)
        ray.start("a", "--num-gpus=2", cpus=1)
        assert "without credentials" in ray.oarlock(*run, "--ray", "auto").finish(2).stderr
        first = ray.oarlock(*run, "--cluster-file", "cluster.yaml")
        first.wait_for(gates[0].fired)
        first.process.kill()

        services = ray.services(*flags)
        assert [ray.node_of(services[name]) for name in ("orchestrator", "learner-0", "rollout-0")] == [
            "head",
            "a",
            "a",
        ]
        seen = {p.pid: p.environ().get("CUDA_VISIBLE_DEVICES") for p, _ in ray.processes_on()}
        assert sorted(seen[services[name]["pid"]] for name in ("learner-0", "rollout-0", "reward-0")) == ["", "0", "1"]

        ray.oarlock("scale", "rollout", "2", *flags).finish()  # There is no GPU for it.
        wait_until(lambda: "'GPU': 1.0}: 1+ pending" in ray.run(RAY, "status").finish().stdout)
        ray.oarlock("scale", "rollout", "1", *flags).finish()
        wait_until(lambda: "pending tasks" not in ray.run(RAY, "status").finish().stdout)

        os.kill(services["rollout-0"]["pid"], signal.SIGKILL)
        gates[0].release()
        gates[1].wait()
        [supervisor] = [p for p, line in ray.processes_on("head") if "ray_cluster.supervise" in line]
        supervisor.kill()
        before = services["orchestrator"]["pid"]
        wait_until(lambda: ray.services(*flags).get("orchestrator", {}).get("pid", before) != before)
        again = ray.oarlock(*run, "--cluster-file", "cluster.yaml")
        again.wait_for(lambda: "already running on Ray" in again.stderr)
        gates[1].release()
        assert "model after step 5" in again.finish().stdout
        ray.wait_until_oarlock_has_gone()
    assert_sound(job, 5)


def test_an_address_that_is_no_ray_cluster_is_refused(job):
    assert "must be `auto` or HOST:PORT" in job.run("--ray", "local", status=2).stderr
    assert "Cannot join a Ray cluster" in job.run("--ray", f"127.0.0.1:{free_port()}", status=2).stderr


@pytest.mark.ray
@pytest.mark.parametrize("as_ray_job", [False, True], ids=["from the head", "through ray job submit"])
def test_sft_then_grpo_on_two_nodes_through_a_new_node_and_a_dead_one(
    real_job, tiny_model, processes, monkeypatch, as_ray_job
):
    job = real_job(tiny_model())
    (job.folder / "grpo.yaml").write_text((job.folder / "job.yaml").read_text())
    job.as_sft()
    write_cluster(job, learner_nodes=2, cpus_per_replica=2)
    # The SFT job has three steps, so this holds the learner in GRPO's fourth.
    *_, held = [job.faults.at("updated", action, rank=0) for action in ["note"] * 6 + ["hold"]]
    with RayNodes(job, processes, {} if as_ray_job else job.faults.environment) as ray:

        def oarlock(*arguments):
            if not as_ray_job:
                return ray.oarlock(*arguments).finish()
            # The services hear of the faults through the job's runtime_env alone.
            environment = json.dumps({"env_vars": job.faults.environment})
            command = ("env", f"--chdir={job.folder}", "oarlock", *arguments)
            submit = ("job", "submit", "--address=http://127.0.0.1:8265", f"--runtime-env-json={environment}")
            return ray.run(RAY, *submit, "--", *command).finish()

        ray.start("head", *([] if as_ray_job else [NO_DASHBOARD]))
        ray.start("a", cpus=3)
        ray.start("b", cpus=1)
        oarlock("up", "cluster.yaml")
        training = ("learner.ranks=2", "train.lr=0.003", "checkpoint.every=2")
        oarlock("submit", "job.yaml", *training, "output_dir=sft", *FLAGS)
        grpo = ("model=sft", "train.steps=7", "rollout.shared_memory=false")
        oarlock("submit", "grpo.yaml", *training, *grpo, *FLAGS)
        held.wait()

        services = ray.services(*FLAGS)
        assert {ray.node_of(services[name]) for name in ("learner-0", "learner-0.1")} == {"a", "b"}
        for node in "ab":
            assert sum("oarlock_learner.service.rank" in line for _, line in ray.processes_on(node)) == 1
        ray.start("c", cpus=3)
        oarlock("scale", "rollout", "2", *FLAGS)
        wait_until(lambda: ray.services(*FLAGS).get("rollout-1", {}).get("version") == "3")
        assert ray.node_of(ray.services(*FLAGS)["rollout-1"]) == "c"

        ray.kill("a" if as_ray_job else "b")  # Either has one of the ranks, and `a` has a replica too.
        held.release()
        wait_until(
            lambda: job.output.joinpath("model").exists() or "failed" in ray.oarlock("jobs", *FLAGS).finish().stdout
        )
        assert "c" in {ray.node_of(ray.services(*FLAGS)[name]) for name in ("learner-0", "learner-0.1")}
        oarlock("down", *FLAGS)
        ray.wait_until_oarlock_has_gone()
    assert_records_sound(job, 3, "sft")
    assert_records_sound(job, 7)
    assert max(line["logprob_gap"] for line in job.metrics()) < 1e-3
    assert "rollout-1" in {sample["replica"] for step in (5, 6, 7) for sample in job.samples(step)}
    monkeypatch.setenv("OMP_NUM_THREADS", str(cpu_cores()))  # As each rank had on its own node, so as to round alike.
    assert has_unbroken_weights(processes, job.output)
