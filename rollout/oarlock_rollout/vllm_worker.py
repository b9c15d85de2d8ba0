"""The part of Oarlock that runs inside vLLM's workers."""

import mmap
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

Specs = list[tuple[str, str, list[int], int]]  # Name, type, shape and size in bytes.


class WeightLoader:
    """vLLM adds these methods to its worker class."""

    def load_staged_weights(self: Any, path: str, specs: Specs) -> None:
        self.reload_weights(weights_iterator=_tensors(path, specs))
        # On a CPU the output head multiplies by a repacked copy of its weight. When that weight is tied to
        # the embeddings, the reload leaves the copy as it was, and says nothing.
        if self.device.type == "cpu":
            for module in self.get_model().modules():
                if isinstance(module, ParallelLMHead):
                    module.quant_method.process_weights_after_loading(module)


def _tensors(path: str, specs: Specs) -> Iterator[tuple[str, torch.Tensor]]:
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    staged = torch.frombuffer(memory, dtype=torch.uint8)
    for (name, dtype, shape, _), raw in zip(specs, staged.split([size for *_, size in specs]), strict=True):
        yield name, raw.view(getattr(torch, dtype)).view(shape)
