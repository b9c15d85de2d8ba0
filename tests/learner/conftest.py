import pytest

from tests.support.ranks import Ranks


@pytest.fixture(scope="package")
def rank_group(tmp_path_factory):
    """Returns a function that gives a rank group of so many real DeepSpeed ranks."""
    rank_groups = {}

    def get(size):
        if size in rank_groups and rank_groups[size].broken:
            rank_groups.pop(size).close()
        if size not in rank_groups:
            rank_groups[size] = Ranks(size, tmp_path_factory.mktemp("gang"))
        return rank_groups[size]

    yield get
    for ranks in rank_groups.values():
        ranks.close()
