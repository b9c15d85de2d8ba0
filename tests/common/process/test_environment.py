import pytest

from oarlock_common.process.environment import cpu_engine_environment


@pytest.mark.parametrize(
    "given, spins", [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)]
)
def test_threads_spin_briefly_unless_the_user_says_how_they_wait(monkeypatch, given, spins):
    monkeypatch.setattr("os.environ", given)
    assert cpu_engine_environment().get("GOMP_SPINCOUNT") == spins
