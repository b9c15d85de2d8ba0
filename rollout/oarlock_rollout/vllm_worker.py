"""The part of Oarlock that runs inside vLLM's workers."""

from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import get_model_loader
from vllm.platforms import CpuArchEnum, current_platform

from oarlock_common.adapters import merged
from oarlock_rollout.staged import Specs, staged_tensors

if current_platform.is_cpu() and current_platform.get_cpu_architecture() == CpuArchEnum.X86:
    import oarlock_rollout.cpu_layers  # noqa: F401


class WeightLoader:
    """vLLM adds these methods to its worker class."""

    def load_staged_weights(self: Any, path: str, specs: Specs) -> None:
        self.replace_weights(staged_tensors(path, specs))

    def load_merged_weights(
        self: Any, path: str, specs: Specs, config_json: str, base: tuple[str, Specs] | None
    ) -> None:
        """For architectures on which vLLM cannot apply an adapter. With no staged base, reads the model's folder."""
        loader = get_model_loader(self.load_config)
        tensors = staged_tensors(*base) if base else loader.get_all_weights(self.model_config, self.get_model())
        self.replace_weights(merged(tensors, dict(staged_tensors(path, specs)), config_json))

    def replace_weights(self: Any, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        self.reload_weights(weights_iterator=tensors)
        # On a CPU the output head multiplies by a repacked copy of its weight. When that weight is tied to
        # the embeddings, the reload leaves the copy as it was, and says nothing.
        if self.device.type == "cpu":
            for module in self.get_model().modules():
                if isinstance(module, ParallelLMHead):
                    module.quant_method.process_weights_after_loading(module)
