import asyncio

from oarlock_common.tasks import all_of


def test_a_cancelled_all_of_lets_every_task_finish_clearing_up():
    cleared = []

    async def work(turns):
        try:
            await asyncio.Event().wait()
        finally:
            for _ in range(turns):
                await asyncio.sleep(0)
            cleared.append(turns)

    async def cancel():
        task = asyncio.create_task(all_of([work(1), work(50)]))
        await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel())
    assert cleared == [1, 50]
