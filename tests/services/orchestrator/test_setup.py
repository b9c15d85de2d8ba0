"""The registry, and the defaults that follow from what registers."""

import subprocess
import sys

import pytest

from oarlock.orchestrator.defaults import for_devices
from oarlock.orchestrator.registry import LEASE_S, Registry
from oarlock_common.errors import RefusedError
from oarlock_protos.v1.orchestrator_pb2 import Device, ServiceInfo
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


def test_an_id_is_held_until_its_lease_runs_out():
    now = [0.0]
    registry = Registry(lambda: now[0])
    first, second = (ServiceInfo(role="rollout", id="a", address=address, state="idle") for address in ("h:1", "h:2"))
    assert registry.renew(first) and not registry.renew(first)
    with pytest.raises(RefusedError, match="held by the service at h:1"):
        registry.renew(second)
    now[0] += LEASE_S + 1
    assert [service.state for service in registry.everyone()] == ["lost"]
    assert registry.renew(second) and registry.everyone() == [second]


def test_the_orchestrator_and_the_light_parents_import_without_torch():
    hide = "import sys; sys.modules.update(dict.fromkeys(['torch', 'vllm', 'deepspeed']))"
    modules = "oarlock.orchestrator.server, oarlock_learner.server, oarlock_rollout.server, oarlock_reward.server"
    assert subprocess.run([sys.executable, "-c", f"{hide}; import {modules}"]).returncode == 0
