import pytest

from oarlock.data.order import Cursor
from oarlock.orchestrator.jobs.replay_check import replay_differs
from oarlock.state.ledger import Ledger
from oarlock_common.errors import OarlockError
from oarlock_protos.v1.learner_pb2 import StepReply
from tests.support.settings import make_settings

FIRST = {"loss": 2.0, "grad_norm": 1.0}


@pytest.fixture(params=["hash", ""], ids=["with replicas", "without"])
def replay(request, tmp_path):
    """Two steps on a CPU and one on a GPU, and a function that replays one of them."""
    ledger = Ledger(tmp_path / "ledger")
    ledger.record_settings("{}", {"data": ""}, {})
    for step, numerics in enumerate(("cpu", "cpu", ""), start=1):
        ledger.record_intent(step, "", 0, Cursor(), [], {}, {})
        ledger.commit(step, request.param, FIRST, numerics)

    def differs(step, numerics, sections=None, **metrics):
        digest = request.param and ("other" if metrics else "hash")
        reply = StepReply(metrics=FIRST | metrics, numerics=numerics, weights={"version": {"hash": digest}})
        return replay_differs(make_settings(**sections or {}), ledger, ledger.intent(step), reply)

    differs.ledger = ledger
    return differs


def test_g2_a_replay_on_the_same_numerics_must_be_exact(replay):
    assert not replay(2, "cpu") and not replay(3, "")
    with pytest.raises(OarlockError, match=r"step 2 differs.*grad_norm was 1 and is 1\.0000001.*should be exact"):
        replay(2, "cpu", grad_norm=1.0000001)
    assert replay(2, "cpu", {"recovery": {"strict_replay": False}}, grad_norm=3)


@pytest.mark.parametrize("step, numerics", [(2, "other threads"), (2, ""), (3, ""), (3, "cpu")])
def test_g2_elsewhere_it_may_differ_by_rounding_and_no_more(replay, step, numerics):
    assert replay(step, numerics, loss=2.01, grad_norm=0.98)
    for far in ({"loss": 2.5}, {"grad_norm": 0.5}, {"grad_norm": float("nan")}):
        with pytest.raises(OarlockError, match="more than rounding"):
            replay(step, numerics, **far)


def test_g2_a_step_after_one_that_differed_only_warns(replay, caplog):
    replay.ledger.record_replayed_hash(1, "other")
    assert replay(2, "cpu", grad_norm=2) and "grad_norm was 1 and is 2" in caplog.text
