import pytest

from oarlock_protos.v1.reward_pb2_grpc import RewardStub
from tests.support.processes import Processes
from tests.support.rewards import Rewards
from tests.support.services import start_service


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    keys = {"JUDGE_KEY": "sk-0123456789abcdefXYZ\n", "OPENAI_API_KEY": ""}
    with Processes() as processes:
        yield RewardStub(start_service(processes, "reward", tmp_path_factory.mktemp("cluster"), env=keys))


@pytest.fixture
def rewards(service, tmp_path):
    """The real service, with its worker processes."""
    return Rewards(service, tmp_path)
