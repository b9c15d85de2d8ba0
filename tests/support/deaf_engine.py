from oarlock_rollout.vllm_engine import VllmEngine


class DeafVllmEngine(VllmEngine):
    """Real vLLM with the push disabled: it takes every version, and loads none."""

    async def load_weights(self, path, tensors):
        pass
