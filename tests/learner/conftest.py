import pytest

from tests.support.ranks import Ranks


@pytest.fixture(scope="package")
def gang(tmp_path_factory):
    """Returns a function that gives a gang of so many real DeepSpeed ranks."""
    gangs = {}

    def get(size):
        if size in gangs and gangs[size].broken:
            gangs.pop(size).close()
        if size not in gangs:
            gangs[size] = Ranks(size, tmp_path_factory.mktemp("gang"))
        return gangs[size]

    yield get
    for ranks in gangs.values():
        ranks.close()
