"""A model's weights as whole tensors in host memory, under the names that checkpoints use."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from oarlock_common.adapters import merged
from oarlock_learner.lora import Adapter, is_transposed
from oarlock_learner.sender import HostTensor
from oarlock_protos.v1.common_pb2 import TensorSpec

Tensors = dict[str, Tensor]
# Copies tensors to the host. Under DeepSpeed it is a collective, which gives nothing except on rank 0.
Copier = Callable[[Iterable[tuple[str, Tensor]]], Tensors]


class Weights:
    def __init__(self, model: Any, adapter: Adapter | None, copy: Copier) -> None:
        self.model, self.adapter, self._copy = model, adapter, copy

    def trained(self) -> Tensors:
        """The adapter if there is one, else the whole model."""
        return self._copy(self.adapter.tensors()) if self.adapter else self.base()

    def base(self) -> Tensors:
        """The model without any adapter. 4-bit weights come out as the values that they stand for."""
        return revert_weight_conversion(self.model, self._copy(self._base_tensors()))

    def whole(self) -> Tensors:
        """The model with any adapter merged into it."""
        if not self.adapter:
            return self.base()
        base, adapter = self._copy(self._base_tensors()), self.trained()
        tensors = merged(base.items(), adapter, self.adapter.config_json)
        for name, tensor in tensors:
            base[name].copy_(tensor)
        return revert_weight_conversion(self.model, base)

    def _base_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Parameters and saved buffers. A tied head appears once, as the embeddings."""
        seen = set()
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if id(tensor) in seen or ".lora_" in name or ".weight." in name:  # The last are a 4-bit weight's scales.
                continue
            seen.add(id(tensor))
            if getattr(tensor, "quant_state", None) is not None:
                tensor = _dequantised(self.model.get_submodule(name.removesuffix(".weight"))).to(self.model.dtype)
            yield name.replace(".base_layer.", "."), tensor


def _dequantised(layer: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    weight = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return weight.T.contiguous() if is_transposed(layer) else weight


def as_host_tensors(tensors: Tensors) -> list[HostTensor]:
    """Wide types come first, so that every tensor is aligned when they are laid end to end."""
    result = []
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        dtype = str(tensor.dtype).removeprefix("torch.")
        spec = TensorSpec(name=name, dtype=dtype, shape=tensor.shape, size_bytes=tensor.nbytes)
        result.append(HostTensor(spec, tensor.contiguous().view(-1).view(torch.uint8).numpy().data))
    return result
