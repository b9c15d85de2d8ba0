"""The registry, and the defaults that follow from what registers."""

import subprocess
import sys

import pytest

from oarlock.jobs.defaults import for_devices
from oarlock.orchestrator.workers.registry import Registry, shares
from oarlock_common.errors import RefusedError
from oarlock_protos.v1.orchestrator_pb2 import Device, ServiceInfo, Term
from tests.support.settings import make_settings


def on(name):
    gpu = name.startswith("gpu")
    return ServiceInfo(devices=[Device(id=name, kind="cuda" if gpu else "cpu", fast_bf16=gpu)])


@pytest.mark.parametrize(
    "learner, replicas, expected",
    [
        ("cpu", ["cpu"], ("fp32", 0, None)),
        ("gpu0", ["gpu0"], ("bf16", 0, 0.35)),
        ("gpu0", ["gpu1", "gpu2"], ("bf16", 1, 0.85)),
        ("gpu0", ["gpu1", "gpu1"], ("bf16", 1, 0.425)),
    ],
)
def test_defaults_follow_the_devices(learner, replicas, expected):
    unset = make_settings(learner={"dtype": "auto"}, rollout={"dtype": "auto", "max_staleness": None})
    settings = for_devices(unset, on(learner), [on(name) for name in replicas])
    assert (settings.learner.dtype, settings.rollout.max_staleness, settings.rollout.memory_share) == expected
    assert settings.rollout.dtype == settings.learner.dtype


TERM = Term(cluster="c", number=1)


def replica(name, instance="1", **more):
    return ServiceInfo(role="rollout", id=name, instance=instance, address=f"127.0.0.1:{instance}", term=TERM, **more)


def test_an_id_is_held_while_its_holder_renews():
    now = [0.0]
    registry = Registry(TERM, 30, clock=lambda: now[0])
    registry.renew(replica("a"))
    with pytest.raises(RefusedError, match=r"held by the service at 127\.0\.0\.1:1"):
        registry.renew(replica("a", "2"))
    now[0] += 31
    assert [service.state for service in registry.everyone()] == ["lost"]
    registry.renew(replica("a", "2"))
    assert registry.everyone() == [replica("a", "2")]
    now[0] += 1e4
    registry.expire()
    assert registry.everyone() == []


def test_an_engine_is_kept_only_for_a_job_that_may_take_it_back():
    registry = Registry(TERM, 30)
    registry.active_jobs = {"running"}
    assert registry.renew(replica("a", job="running"))
    assert not registry.renew(replica("b", job="cancelled"))
    assert not registry.renew(replica("c", job="running", draining=True))


def test_replicas_are_shared_by_weight_and_every_job_gets_one_first():
    assert shares(8, {"a": 3, "b": 1}) == {"a": 6, "b": 2}
    assert shares(2, {"a": 100, "b": 1}) == {"a": 1, "b": 1}
    assert shares(1, {"a": 1, "b": 1}) == {"a": 1, "b": 0}


def test_the_orchestrator_and_the_light_parents_import_without_torch():
    hide = "import sys; sys.modules.update(dict.fromkeys(['torch', 'vllm', 'deepspeed']))"
    modules = (
        "oarlock.orchestrator.server, oarlock_learner.service.server, oarlock_rollout.server, oarlock_reward.server"
    )
    assert subprocess.run([sys.executable, "-c", f"{hide}; import {modules}"]).returncode == 0
