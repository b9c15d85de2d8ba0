"""A custom advantage function in its worker process."""

import asyncio

import pytest

from oarlock.jobs.custom_code import with_custom_code
from oarlock.orchestrator.estimation.estimator import Estimator
from oarlock_common.errors import OarlockError
from tests.support.settings import make_settings

CODE = """
import os, time
def advantage(rewards, lengths):
    print("not a reply")
    {0: lambda: time.sleep(600), 1: lambda: os._exit(3), 2: lambda: 1 / 0}.get(rewards[0], int)()
    return [reward * length for reward, length in zip(rewards, lengths)]
"""


def test_it_has_a_deadline_and_no_failure_spoils_the_next_call(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    settings = make_settings(loss={"advantage": f"{tmp_path}/mine.py:advantage"}, timeouts={"advantage_s": 2})
    estimator = Estimator(settings.with_values({"loss": with_custom_code(settings.loss)}))

    def of(first):
        return estimator.of([([first, None, 1], [2, 2, 2])])

    async def main():
        for first, failure in enumerate((r"over 2 s .*timeouts\.advantage_s", "status 3", "line 5: ZeroDivisionError")):
            with pytest.raises(OarlockError, match=failure):
                await of(first)
        assert await of(5) == [[10, 0, 2]]
        await estimator.close()

    asyncio.run(main())
