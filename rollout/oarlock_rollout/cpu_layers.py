"""CPU replacements for some of vLLM's layers, installed when this module is imported."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.v1.sample import sampler

_VECTOR = 16  # The kernels work in whole vectors.
_RANK_ROWS = 32
_HAS_BF16 = torch.cpu._is_avx512_bf16_supported()


def _kernels_truncate(x: Tensor) -> bool:
    """Returns whether vLLM's kernels would round x's dtype towards zero, a bias that adds up over the layers."""
    return x.dtype == torch.bfloat16 and not _HAS_BF16


@RMSNorm.register_oot
class KernelRmsNorm(RMSNorm):
    """RMSNorm on vLLM's fused CPU kernels. Without compilation, vLLM would run seven torch operations instead."""

    def forward_cpu(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        weight = self.weight.data
        inputs = (x,) if residual is None else (x, residual)
        plain = all(each.ndim == 2 and each.is_contiguous() and each.dtype == weight.dtype for each in inputs)
        suits_kernels = self.has_weight and not (self.variance_size_override or len(weight) % _VECTOR)
        if not (plain and suits_kernels) or _kernels_truncate(x):
            return self.forward_native(x, residual)
        if residual is None:
            torch.ops._C.rms_norm(out := torch.empty_like(x), x, weight, self.variance_epsilon)
            return out
        torch.ops._C.fused_add_rms_norm(x, residual, weight, self.variance_epsilon)  # In place, as on a GPU.
        return x, residual


def _pack_when_used(method: Any, layer: Any) -> None:
    """Defers packing an embedding table for matmul until its first matmul.

    vLLM repacks every embedding table at each load, although only the LM head multiplies by one.
    """

    def first_product(*arguments: Any) -> Tensor:
        dispatch_cpu_unquantized_gemm(layer, remove_weight=False)
        return layer.cpu_linear(*arguments)

    layer.cpu_linear = first_product


def _token_ranks(logprobs: Tensor, chosen: Tensor) -> Tensor:
    """Returns how many of each row's logprobs [tokens, vocabulary] are at least its chosen one [tokens, 1].

    vLLM compiles this even in eager mode, which takes seconds at each start. Floats sum faster than booleans.
    """
    blocks = zip(logprobs.split(_RANK_ROWS), chosen.split(_RANK_ROWS), strict=True)
    counts = [torch.ge(rows, own, out=torch.empty(rows.shape, dtype=torch.float32)).sum(-1) for rows, own in blocks]
    return torch.cat(counts).long()


UnquantizedEmbeddingMethod.process_weights_after_loading = _pack_when_used
sampler.batched_count_greater_than = _token_ranks
