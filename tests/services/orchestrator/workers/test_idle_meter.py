import asyncio

from oarlock.orchestrator.workers.idle_meter import IdleMeter
from tests.support import virtual_time


def test_one_long_completion_leaves_the_other_replicas_idle():
    async def main():
        meter = IdleMeter(lambda: 4)

        async def group(replica, seconds):
            with meter.working(replica):
                await asyncio.sleep(seconds)

        await asyncio.gather(group("a", 100), group("a", 10), group("b", 10), group("c", 10))
        assert meter.read() == 1 - 120 / 400
        await asyncio.sleep(5)
        assert meter.read() == 1

    virtual_time.run(main())
