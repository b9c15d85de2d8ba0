"""vLLM's async engine, set up so that what it reports is what it sampled."""

import contextlib
import json
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from oarlock_common import devices
from oarlock_common.engine_process import SCRATCH
from oarlock_common.errors import OarlockError
from oarlock_common.settings import JobSettings
from oarlock_common.shared_file import path_of
from oarlock_common.tasks import all_of
from oarlock_protos.v1.common_pb2 import NcclGroup, TensorSpec
from oarlock_protos.v1.rollout_pb2 import GenerateRequest
from oarlock_rollout import environment
from oarlock_rollout.answer import Answer
from oarlock_rollout.staged import Specs, plain_specs, staged_tensors

# Only whole blocks of a prompt are shared within its group, and the CPU's default is 128 tokens.
_CPU_BLOCK_TOKENS = 32
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class VllmEngine:
    def __init__(self, settings: JobSettings, model_dir: str) -> None:
        rollout = settings.rollout
        on_cpu = environment.prepare(devices.cpu_cores() // (rollout.replicas * rollout.tensor_parallel_size))
        from vllm import AsyncEngineArgs
        from vllm.config.weight_transfer import WeightTransferConfig
        from vllm.platforms import current_platform
        from vllm.v1.engine.async_llm import AsyncLLM

        memory = {}
        if on_cpu:
            memory = {"kv_cache_memory_bytes": cpu_cache_bytes(settings, model_dir), "block_size": _CPU_BLOCK_TOKENS}
        nccl = rollout.weight_transfer == "nccl"
        arguments = AsyncEngineArgs(
            model=model_dir,
            dtype={"fp32": "float32", "bf16": "bfloat16", "auto": "auto"}[rollout.dtype],
            max_model_len=settings.data.max_length,
            tensor_parallel_size=rollout.tensor_parallel_size,
            # On a CPU this share only has to be free at start-up; the cache's size is given in bytes.
            gpu_memory_utilization=0.01 if on_cpu else rollout.memory_share,
            enforce_eager=on_cpu if rollout.enforce_eager is None else rollout.enforce_eager,
            enable_prefix_caching=True,
            weight_transfer_config=WeightTransferConfig(backend="nccl") if nccl else None,
            enable_sleep_mode=rollout.take_turns and not on_cpu,
            logprobs_mode="processed_logprobs",  # After the temperature.
            generation_config="vllm",  # The model's own sampling defaults play no part.
            skip_tokenizer_init=True,
            disable_log_stats=True,
            worker_extension_cls="oarlock_rollout.vllm_worker.WeightLoader",
            **memory,
        )
        # On a GPU, vLLM's adapter kernels take only 16-bit weights.
        self._merges = bool(settings.lora) and not (
            (on_cpu or rollout.dtype == "bf16") and _enable_lora(arguments, settings)
        )
        self._can_sleep = arguments.enable_sleep_mode  # On a CPU there is nowhere to move the weights to.
        self._adapter: Any = None
        self._group: NcclGroup | None = None
        self._base: tuple[BinaryIO, Specs] | None = None  # Kept only to merge adapters into.
        self._llm = AsyncLLM.from_engine_args(arguments)
        self._load_timeout_s = settings.timeouts.push_s
        device = "CPU" if on_cpu else f"{current_platform.device_type.upper()} ({current_platform.get_device_name()})"
        self.description = f"vLLM on {device}, {rollout.dtype}, tensor-parallel size {rollout.tensor_parallel_size}"
        if self._merges:
            self.description += "; each adapter is merged into the weights, as vLLM cannot apply this one itself"

    async def generate(self, request: GenerateRequest, answers: Sequence[Answer]) -> None:
        # One request for each, as vLLM itself makes for `n`. They find the prompt in the prefix cache.
        await all_of(self._continue(request, answer) for answer in answers)

    async def _continue(self, request: GenerateRequest, answer: Answer) -> None:
        outputs = self._stream(
            [*request.prompt_ids, *answer.token_ids],
            seed=answer.next_seed,
            temperature=request.temperature,
            max_tokens=request.max_new_tokens - len(answer.token_ids),
            stop_token_ids=list(request.stop_token_ids),
            logprobs=0,
        )
        async with outputs as results:
            async for result in results:
                new = result.outputs[0]
                if new.finish_reason not in (None, "stop", "length"):
                    raise OarlockError(f"vLLM ended an answer early, with the reason {new.finish_reason!r}.")
                logprobs = [top[token].logprob for token, top in zip(new.token_ids, new.logprobs or (), strict=True)]
                answer.add(new.token_ids, logprobs, new.finish_reason)

    async def sleep(self) -> None:
        if self._can_sleep:
            await self._llm.sleep(level=1)  # The weights go to host memory, and the cache is dropped.

    async def wake(self) -> None:
        if self._can_sleep:
            await self._llm.wake_up()

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        async with self._stream(token_ids, temperature=0, max_tokens=1, prompt_logprobs=0) as results:
            [found] = [result.prompt_logprobs async for result in results if result.prompt_logprobs]
        return [top[token].logprob for token, top in zip(token_ids[1:], found[1:], strict=True)]

    def _stream(self, token_ids: Sequence[int], **sampling: Any) -> contextlib.aclosing[Any]:
        """Each result has the tokens since the last. Leaving the block aborts the request."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        parameters = SamplingParams(detokenize=False, output_kind=RequestOutputKind.DELTA, **sampling)
        prompt = {"type": "token", "prompt_token_ids": list(token_ids)}
        return contextlib.aclosing(self._llm.generate(prompt, parameters, uuid.uuid4().hex, lora_request=self._adapter))

    async def load_weights(self, path: str, tensors: Sequence[TensorSpec]) -> None:
        if self._merges:
            self._base = (open(path, "rb"), plain_specs(tensors))  # noqa: SIM115
        else:
            await self._reload("load_staged_weights", path, plain_specs(tensors))

    async def receive_weights(self, group: NcclGroup, tensors: Sequence[TensorSpec]) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest

        await self._llm.pause_generation(mode="abort", clear_cache=True)
        if group != self._group:
            meeting = {"master_address": group.host, "master_port": group.port, "world_size": group.size}
            await self._llm.shutdown_weight_transfer_engine()
            await self._llm.init_weight_transfer_engine(WeightTransferInitRequest({**meeting, "rank_offset": 1}))
            self._group = group
        names, dtypes, shapes, _ = map(list, zip(*plain_specs(tensors), strict=True))
        update = {"names": names, "dtype_names": dtypes, "shapes": shapes}
        await self._llm.start_weight_update()
        await self._llm.update_weights(WeightTransferUpdateRequest(update))
        await self._llm.finish_weight_update()
        await self._llm.resume_generation()

    async def load_adapter(self, path: str, tensors: Sequence[TensorSpec], config_json: str) -> None:
        if self._merges:
            base = self._base and (path_of(self._base[0]), self._base[1])
            await self._reload("load_merged_weights", path, plain_specs(tensors), config_json, base)
            return
        from safetensors.torch import save_file
        from vllm.lora.request import LoRARequest

        # vLLM reads adapters from folders. It never reloads an id that it knows, and keys its prefix cache on
        # the name, so each version gets a new one of both.
        folder = Path(os.environ[SCRATCH])
        (folder / "adapter_config.json").write_text(config_json)
        copies = {name: tensor.clone() for name, tensor in staged_tensors(path, plain_specs(tensors))}
        (folder / "adapter_model.safetensors").unlink(missing_ok=True)
        save_file(copies, folder / "adapter_model.safetensors")
        number = self._adapter.lora_int_id + 1 if self._adapter else 1
        await self._llm.pause_generation(mode="abort", clear_cache=True)
        if self._adapter:
            await self._llm.remove_lora(self._adapter.lora_int_id)
        self._adapter = LoRARequest(lora_name=f"version-{number}", lora_int_id=number, lora_path=str(folder))
        await self._llm.add_lora(self._adapter)
        await self._llm.resume_generation()

    async def _reload(self, method: str, *arguments: Any) -> None:
        await self._llm.pause_generation(mode="abort", clear_cache=True)
        await self._llm.collective_rpc(method, timeout=self._load_timeout_s, args=arguments)
        await self._llm.resume_generation()


def _enable_lora(arguments: Any, settings: JobSettings) -> bool:
    """Turns on vLLM's own adapters, if it has them for this architecture and rank."""
    from vllm.model_executor.models import supports_lora

    assert settings.lora
    config = arguments.create_model_config()
    architecture, _ = config.registry.resolve_model_cls(config.architectures, model_config=config)
    ranks = [rank for rank in _LORA_RANKS if rank >= settings.lora.rank]
    if not ranks or config.is_moe or not supports_lora(architecture):
        return False
    arguments.enable_lora, arguments.max_lora_rank = True, ranks[0]
    return True


def cpu_cache_bytes(settings: JobSettings, model_dir: str) -> int:
    """The attention cache's size on a CPU: the share asked for, or what a batch needs, up to 2 GiB."""
    if share := settings.rollout.memory_share:
        return int(share * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    config = json.loads((Path(model_dir) / "config.json").read_text(encoding="utf-8"))
    try:
        heads = config["num_attention_heads"]
        width = config.get("num_key_value_heads", heads) * (config.get("head_dim") or config["hidden_size"] // heads)
        token_bytes = 2 * config["num_hidden_layers"] * width * (2 if settings.rollout.dtype == "bf16" else 4)
    except (KeyError, TypeError):
        return 2 << 30
    sequence_bytes = token_bytes * ((settings.data.max_length or 0) + 2 * _CPU_BLOCK_TOKENS)
    batch_bytes = sequence_bytes * settings.train.batch_size * settings.rollout.group_size
    return max(sequence_bytes, 256 << 20, min(batch_bytes, 2 << 30))
