"""A model's weights as whole tensors in host memory, under the names that checkpoints use."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from oarlock_common.adapters import merged
from oarlock_learner.lora import Adapter, is_transposed
from oarlock_learner.sender import HostTensor
from oarlock_protos.v1.common_pb2 import TensorSpec

log = logging.getLogger(__name__)

_LEAST_KEPT = 0.9

Tensors = dict[str, Tensor]
# Brings tensors to the host, where they may still be the model's own. Under DeepSpeed it is a collective, which gives
# nothing except on rank 0.
Fetcher = Callable[[Iterable[tuple[str, Tensor]]], Tensors]


class Weights:
    def __init__(self, model: Any, adapter: Adapter | None, fetch: Fetcher) -> None:
        self.model, self.adapter, self._fetch = model, adapter, fetch

    def trained(self) -> Tensors:
        """The adapter if there is one, else the whole model."""
        return self._fetch(self.adapter.tensors()) if self.adapter else self.base()

    def base(self) -> Tensors:
        """The model without any adapter. 4-bit weights come out as the values that they stand for."""
        return revert_weight_conversion(self.model, self._fetch(self._base_tensors()))

    def whole(self) -> Tensors:
        """The model with any adapter merged into it. In fp32, if rounding to bf16 would undo much of the adapter."""
        if not self.adapter:
            return self.base()
        base, adapter, config = self._fetch(self._base_tensors()), self.trained(), self.adapter.config_json
        kept = intended = 0.0
        for name, exact in merged(base.items(), adapter, config):
            if exact.dtype != (start := base[name]).dtype:
                kept += float(((exact.to(start.dtype).float() - start) * (exact - start)).sum())
                intended += float((exact - start).square().sum())
        widen = kept < _LEAST_KEPT * intended
        if widen:
            log.warning(
                "Merged in bf16, only %.0f%% of the adapter would remain, so the export is in fp32.",
                100 * kept / intended,
            )
        for name, exact in merged(list(base.items()), adapter, config):
            base[name] = exact.float() if widen and exact.is_floating_point() else exact.to(base[name].dtype)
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
