"""What limits a job, what is done about it, and how a learner is spread over nodes."""

import asyncio

import pytest

from oarlock.launch.autoscale import Autoscaler, next_count
from oarlock.orchestrator.workers.registry import Registry
from oarlock.records.bottleneck import limit
from oarlock_common.errors import InputError
from oarlock_learner.service.rank_group import ranks_by_node
from oarlock_protos.v1.orchestrator_pb2 import Device, JobStatus, ServiceInfo, StatusReply, Term
from tests.support.processes import wait_until
from tests.support.soundness import assert_sound


@pytest.mark.parametrize(
    "batch, learner, rollout, expected",
    [
        (7, 3, (9, 0), "the learner waits for rollouts 70% of the time: add replicas"),
        (7, 3, (2, 4), "weight sync takes 40% of the time"),
        (7, 3, (1, 1), "the learner waits for rewards 50% of the time"),
        (7, 3, None, "the learner waits for data 70% of the time"),
        (1, 9, (5, 1), "the learner is busy 90% of the time"),
        (1, 3, None, "saving, evaluating and recovering take 60% of the time"),
    ],
)
def test_the_limit_in_words(batch, learner, rollout, expected):
    step = {"seconds": 10, "batch_seconds": batch, "learner_seconds": learner}
    step |= dict(zip(("generation_seconds", "push_seconds"), rollout or (), strict=False))
    assert limit([step, step], overlapped=True).startswith(expected)


@pytest.mark.parametrize("start", [1, 5, 40])
@pytest.mark.parametrize("work", [0.5, 3, 11.5])
def test_the_count_settles_near_what_keeps_the_learner_busy(start, work):
    """A batch takes one replica `work` times as long as it takes the learner."""
    counts = [start]
    for _ in range(60):
        step = max(1, sampling := work / counts[-1])
        counts.append(next_count(counts[-1], 1 - 1 / step, 1 - sampling / step))
    assert len(set(counts[-10:])) == 1 and 0.75 * work <= counts[-1] <= work / 0.8 + 1


def test_it_waits_for_the_replicas_that_it_has_asked_for_and_for_steps_with_them():
    def decide(count, working, step):
        job = JobStatus(id="j", state="running", step=step, learner_idle_share=0.9, replicas_idle_share=0)
        replicas = [ServiceInfo(role="rollout", state="ready", version="1")] * working
        return scaler.decide(count, StatusReply(jobs=[job], services=replicas))

    scaler = Autoscaler(1, 3)
    history = [(1, 1, 1), (1, 1, 6), (1, 1, 7), (2, 1, 8), (2, 1, 50), (2, 2, 51), (2, 2, 57)]
    assert [decide(*each) for each in history] == [1, 1, 2, 2, 2, 2, 3]


@pytest.mark.long
@pytest.mark.slow
def test_a_job_that_waits_for_rollouts_gets_another_replica(job):
    (job.folder / "cluster.yaml").write_text("max_rollout: 2")
    command = job.start("--cluster-file", "cluster.yaml", "train.steps=9999", script={"generate_s": 0.1, "slots": 1})
    command.wait_for(lambda: (job.service("rollout-1") or {}).get("version"))
    step = job.step() + 3
    wait_until(lambda: job.step() > step)
    assert {sample["replica"] for sample in job.samples(step)} == {"rollout-0", "rollout-1"}


@pytest.mark.slow
def test_replicas_sleep_whenever_the_learner_works_even_in_a_replay(job):
    job.faults.at("training", "kill", step=4)
    job.run("rollout.take_turns=true", "rollout.replicas=2", "train.steps=5", "checkpoint.every=2")
    awake = set()
    for entry in job.journal(None):
        if entry["event"] in ("engine", "wake", "sleep"):
            (awake.remove if entry["event"] == "sleep" else awake.add)(entry["pid"])
        assert not (entry["event"] in ("load", "train") and awake)
        assert entry["event"] not in ("generate", "weights") or entry["pid"] in awake
    assert_sound(job, 5)
    assert "must be 0" in job.run("rollout.take_turns=true", "rollout.max_staleness=1", status=2).stderr


@pytest.mark.slow
def test_each_replica_has_one_nccl_group_for_each_life_of_the_learner(job):
    dies = job.faults.at("training", "hold", step=3)
    command = job.start("rollout.weight_transfer=nccl", "rollout.replicas=2", "train.steps=6", script={"step_s": 0.5})
    command.wait_for(dies.fired)
    wait_until(lambda: [job.service(f"rollout-{index}")["version"] for index in (0, 1)] == ["2", "2"])
    job.kill("learner-0")
    command.finish()
    assert len({tuple(entry["group"]) for entry in job.journal("broadcast")}) == 4
    assert (len(job.journal("engine")), job.journal("weights")) == (2, [])
    assert_sound(job, 6)


def test_gpus_fill_one_node_first_and_cpu_ranks_spread():
    gpus, cpu = [Device(kind="cuda")] * 4, [Device(kind="cpu")]
    assert [ranks_by_node(ranks, 3, gpus) for ranks in (2, 6, 12)] == [[2], [4, 2], [4, 4, 4]]
    assert [ranks_by_node(ranks, 3, cpu) for ranks in (1, 2, 7)] == [[1], [1, 1], [3, 2, 2]]
    with pytest.raises(InputError, match="sees 12 device"):
        ranks_by_node(13, 3, gpus)


def test_a_learner_that_waits_for_rewards_gets_no_more_replicas():
    assert next_count(4, learner_idle=0.7, replicas_idle=0.95) == 3


def test_a_learner_winds_up_when_one_of_its_further_nodes_is_told_to_leave():
    async def scenario():
        registry = Registry(term := Term(cluster="c", number=1), lease_s=30)
        registry.renew(ServiceInfo(role="learner", id="first", address="127.0.0.1:1", term=term))
        held = registry.take("job", "learner")
        for draining in (False, True):
            member = {"id": "second", "leader": "first", "job": "job", "draining": draining}
            assert registry.renew(ServiceInfo(role="learner", address="127.0.0.1:2", term=term, **member))
            assert held.leaving.is_set() == draining

    asyncio.run(scenario())
