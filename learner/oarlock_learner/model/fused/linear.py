"""A linear layer that uses the matmuls in `products`, and can accumulate its gradient straight into `.grad`."""

import functools
from typing import Any

from torch import Tensor, autograd, nn

from oarlock_learner.model.fused.products import add_product, product


class _Linear(autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, in_place: bool) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight, ctx.in_place = weight, in_place  # The parameter itself, for ZeRO-3.
        out = product(x, weight.T)
        return out if bias is None else out.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weight, rows = ctx.saved_tensors, ctx.weight, gradient.reshape(-1, gradient.shape[-1])
        (wants_x, wants_weight, wants_bias, _), for_weight = ctx.needs_input_grad, None
        if wants_weight:
            for_weight = add_product(weight.grad if ctx.in_place else None, rows.T, x.reshape(-1, x.shape[-1]))
            if ctx.in_place:
                weight.grad = for_weight
                for_weight = None
        return product(gradient, weight) if wants_x else None, for_weight, rows.sum(0) if wants_bias else None, None


def _forward(layer: nn.Linear, in_place: bool, x: Tensor) -> Tensor:
    return _Linear.apply(x, layer.weight, layer.bias, in_place)


def replace_forward(layer: nn.Linear, in_place: bool) -> None:
    layer.forward = functools.partial(_forward, layer, in_place)  # type: ignore[method-assign]
