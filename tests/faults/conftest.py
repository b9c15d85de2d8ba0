import pytest

from tests.support.by_hand import ByHand


@pytest.fixture
def by_hand(job):
    with ByHand(job) as cluster:
        yield cluster
