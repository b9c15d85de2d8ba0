"""Real vLLM, with the faults that a weight sync could have. A test arms one at the point "sync" or "wake".

STANDING_FAULT names one that comes with every sync but an engine's first.
"""

import os

from oarlock_rollout.staged import plain_specs
from oarlock_rollout.vllm_engine import VllmEngine
from tests.support.fault_points import hook


class FaultyEngine(VllmEngine):
    syncs = 0
    sends_adapter = True

    def _config(self, *arguments):
        config = super()._config(*arguments)
        config.parallel_config.worker_extension_cls = "tests.support.faulty_worker.FaultyWorker"
        return config

    async def _sync(self, load):
        self.syncs += 1
        fault = hook("sync") or (os.environ.get("STANDING_FAULT") if self.syncs > 1 else None)
        self.sends_adapter = fault != "send no adapter"
        await self._llm.collective_rpc("mend")
        if fault != "load nothing":
            await load()
        await self._llm.collective_rpc("spoil", args=(fault or "",))

    async def load_weights(self, *arguments):
        await self._sync(lambda: VllmEngine.load_weights(self, *arguments))

    async def load_adapter(self, *arguments):
        await self._sync(lambda: VllmEngine.load_adapter(self, *arguments))

    async def receive_weights(self, group, tensors):
        """The group's host is the path of a file, which stands in for the learner's broadcasts."""
        await self._llm.collective_rpc("broadcast_from_file", args=(group.host, plain_specs(tensors)))
        self._group = group
        await self._sync(lambda: VllmEngine.receive_weights(self, group, tensors))

    async def wake(self):
        await self._llm.collective_rpc("spoil", args=(hook("wake") or "",))

    def _stream(self, *arguments, **sampling):
        adapter = self._adapter
        self._adapter = adapter if self.sends_adapter else None
        try:
            return super()._stream(*arguments, **sampling)
        finally:
            self._adapter = adapter
