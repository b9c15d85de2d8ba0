import pytest

from oarlock.jobs.placement import Layout, place
from oarlock_common.errors import InputError
from oarlock_common.process import devices
from oarlock_protos.v1.orchestrator_pb2 import Device


def test_replicas_take_the_free_gpus_and_then_share():
    assert place("abcdef", ranks=2, replicas=2, replica_size=2) == (["a", "b"], [["c", "d"], ["e", "f"]])
    assert place("ab", ranks=2, replicas=2, replica_size=1) == (["a", "b"], [["a"], ["b"]])
    assert place("a", ranks=1, replicas=1, replica_size=1) == (["a"], [["a"]])


def test_too_few_gpus_is_refused_by_setting():
    with pytest.raises(InputError, match=r"learner\.ranks is 2, but only 1"):
        place("a", ranks=2, replicas=1, replica_size=1)


def test_auxiliary_models_get_gpus_of_their_own(monkeypatch):
    monkeypatch.setattr(devices, "detect", lambda: [Device(id=name, kind="cuda") for name in "abcde"])
    monkeypatch.setattr(devices, "visibility", "".join)
    layout = Layout({"learner": 1}, 2, 1, auxiliary_gpus=[1, 1])
    assert [layout.environment("learner", index) for index in range(3)] == ["ab", "c", "d"]
    assert layout.environment("rollout", 0) == "e"
    with pytest.raises(InputError, match="want 6 GPUs"):
        Layout({"learner": 1}, 2, 1, auxiliary_gpus=[4])
