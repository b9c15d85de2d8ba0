"""Verifies that vLLM's workers hold the weights of the last weight sync, without trusting the loading code."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, BinaryIO

from oarlock_common.errors import VerificationError
from oarlock_common.weight_sync.shared_file import path_of
from oarlock_protos.v1.common_pb2 import TensorSpec
from oarlock_rollout.staged import Specs, plain_specs

_FAULTS_NAMED = 3
_TRIAL_TOKENS = 8
_LEAST_DISTURBANCE = 0.02  # The least change in some token's log-probability when a LoRA layer is filled with noise.


class VllmInspector:
    def __init__(
        self,
        llm: Any,
        logprobs: Callable[[Sequence[int]], Awaitable[list[float]]],
        adapter_id: Callable[[], int],
        merges: bool,
        timeout_s: float,
    ) -> None:
        """Creates an inspector for the vLLM engine `llm`.

        `logprobs` and `adapter_id` must take the same path as a completion's request. `merges` says whether adapters
        are merged into the weights.
        """
        self._llm = llm
        self._logprobs = logprobs
        self._adapter_id = adapter_id
        self._merges = merges
        self._timeout_s = timeout_s
        self._base: tuple[BinaryIO, Specs] | None = None  # Kept only if adapters are merged into it.
        self._knows_base = False
        self._adapters_checked = 0

    async def check_weights(self, path: str, tensors: Sequence[TensorSpec]) -> int:
        if self._merges:  # vLLM gets these weights only once an adapter is merged into them.
            self._base = (open(path, "rb"), plain_specs(tensors))  # noqa: SIM115
            return 0
        await self._on_workers("expect_weights", (path, plain_specs(tensors)), None, "")
        self._knows_base = True
        return await self.check_again()

    async def check_adapter(self, path: str, tensors: Sequence[TensorSpec], config_json: str) -> int:
        adapter = (path, plain_specs(tensors))
        if self._merges:
            base = self._base and (path_of(self._base[0]), self._base[1])
            await self._on_workers("expect_weights", base, adapter, config_json)
            return await self.check_again()
        if not self._knows_base:
            await self._on_workers("expect_weights", None, None, "")
            self._knows_base = True
        kinds, *_ = await self._on_workers("expect_adapter", adapter, config_json)
        turn = self._adapters_checked % max(1, len(kinds))
        ignored = await self._ignored(kinds[turn : turn + 1] if self._adapters_checked else kinds)
        compared = await self.check_again()  # Last, so that it also sees whether the noise is gone.
        if ignored:
            raise VerificationError(f"vLLM holds the adapter, but does not apply it in {', '.join(ignored)}.")
        self._adapters_checked += 1
        return compared

    async def expect_broadcast(self) -> None:
        await self._on_workers("forget_expected")

    async def check_again(self) -> int:
        workers = await self._on_workers("compare_held", self._adapter_id())
        unused = set.intersection(*(set(worker["unused"]) for worker in workers))
        faults = [f"vLLM ignored {name}" for name in sorted(unused)]
        faults += dict.fromkeys(fault for worker in workers for fault in worker["faults"])
        if faults:
            more = f"; and {len(faults) - _FAULTS_NAMED} more" if len(faults) > _FAULTS_NAMED else ""
            raise VerificationError(f"{'; '.join(faults[:_FAULTS_NAMED])}{more}.")
        return sum(worker["compared"] for worker in workers)

    async def _ignored(self, kinds: list[str]) -> list[str]:
        """Returns the kinds of layer in which vLLM does not apply the adapter, found by filling each with noise.

        Noise is needed because an adapter's real effect, early in training, is lost in rounding.
        """
        token_ids = range(1, min(_TRIAL_TOKENS + 1, self._llm.model_config.max_model_len))
        usual = await self._logprobs(token_ids)
        ignored = []
        for kind in kinds:
            await self._on_workers("disturb_adapter", kind)
            try:
                disturbed = await self._logprobs(token_ids)
            finally:
                await self._on_workers("restore_adapter")
            if all(abs(a - b) < _LEAST_DISTURBANCE for a, b in zip(usual, disturbed, strict=True)):
                ignored.append(kind)
        await self._llm.pause_generation(mode="abort", clear_cache=True)
        await self._llm.resume_generation()
        return ignored

    async def _on_workers(self, method: str, *arguments: Any) -> list[Any]:
        return await self._llm.collective_rpc(method, timeout=self._timeout_s, args=arguments)
