"""In-place gradient accumulation: each layer adds its weight's gradient straight to `.grad`.

Autograd would allocate the gradient and then add it: two more passes over as much memory as the weights take, in every
micro-batch. The weight's hooks are bypassed, so this is not for an optimizer that relies on them, as ZeRO's do.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from oarlock_learner.model.fused.head import ChunkedHead
from oarlock_learner.model.fused.linear import replace_forward


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.ids = ids.reshape(-1)
        ctx.weight = weight
        ctx.padding_id = padding_id
        return weight[ids]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ids = ctx.ids
        weight = ctx.weight
        rows = gradient.reshape(-1, gradient.shape[-1])
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        if ctx.padding_id is not None:
            rows = rows.masked_fill((ids == ctx.padding_id)[:, None], 0)
        weight.grad.index_add_(0, ids, rows)
        return None, None, None


def _embedding(layer: nn.Embedding, ids: Tensor) -> Tensor:
    return _Embedding.apply(ids, layer.weight, layer.padding_idx)


def accumulate_in_place(model: nn.Module) -> None:
    for layer in model.modules():
        if not getattr(getattr(layer, "weight", None), "requires_grad", False):
            continue
        if type(layer) is nn.Linear:
            replace_forward(layer, in_place=True)
        elif type(layer) is nn.Embedding and layer.max_norm is None and not layer.scale_grad_by_freq:
            layer.forward = functools.partial(_embedding, layer)  # type: ignore[method-assign]
        elif isinstance(layer, ChunkedHead):
            layer.accumulates_in_place = True
