import pytest

from oarlock.launch.placement import place
from oarlock_common.errors import InputError


def test_replicas_take_the_free_gpus_and_then_share():
    assert place("abcdef", ranks=2, replicas=2, replica_size=2) == (["a", "b"], [["c", "d"], ["e", "f"]])
    assert place("ab", ranks=2, replicas=2, replica_size=1) == (["a", "b"], [["a"], ["b"]])
    assert place("a", ranks=1, replicas=1, replica_size=1) == (["a"], [["a"]])


def test_too_few_gpus_is_refused_by_setting():
    with pytest.raises(InputError, match=r"learner\.ranks is 2, but only 1"):
        place("a", ranks=2, replicas=1, replica_size=1)
