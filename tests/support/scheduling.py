"""A pytest plugin that tells pytest-xdist which tests must share a worker, and starts the slow ones first."""

import os

import pytest

from oarlock_common.process.imports import large_imports


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # Idle OpenMP threads spin, and starve the other workers.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not hasattr(config, "workerinput"):
        return
    for item in items:
        fixtures = (definitions[-1] for definitions in item._fixtureinfo.name2fixturedefs.values())
        # Such a fixture holds engines or a finished run, which each worker would otherwise make again.
        if shared := sorted(each.baseid for each in fixtures if each.scope in ("module", "package")):
            item.add_marker(pytest.mark.xdist_group(shared[0]))
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with large_imports():
        return (yield)
