"""Fused RMSNorm and SwiGLU layers, which make fewer passes over their activations and save fewer of them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from oarlock_learner.model.fused import linear, products
from oarlock_learner.model.fused.compiled import Compiled


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inverse = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, inverse)
        ctx.weight = weight  # The parameter itself, for ZeRO-3.
        return (x * inverse).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Runs LayerNorm's backward kernel with a mean of 0, and adds back the gradient's mean that it subtracts."""
        (x, inverse), weight, gradient = ctx.saved_tensors, ctx.weight, gradient.contiguous()
        wanted = [True, ctx.needs_input_grad[1], False]
        for_x, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, weight.shape, torch.zeros_like(inverse), inverse, weight, None, wanted
        )
        return for_x.add_((gradient @ weight)[..., None] * inverse / len(weight)), for_weight, None


def _gated(gate: Tensor, up: Tensor) -> tuple[Tensor]:
    return (nn.functional.silu(gate).mul_(up),)


def _gated_gradients(gate: Tensor, up: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(gradient * up, gate), nn.functional.silu(gate).mul_(gradient)


gated = Compiled(_gated, lambda gate: (gate, gate.flip(0)))
gated_gradients = Compiled(_gated_gradients, lambda gate: (gate, gate.flip(0), gate.flip(1)))


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        gated_gradients.prepare(gate)  # Compile in the first pass, which is the startup probe.
        # Detached so that it is not a view, and a model may change it in place.
        return gated(gate.flatten(0, -2), up.flatten(0, -2))[0].view_as(gate).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        found = gated_gradients(*(each.flatten(0, -2) for each in (*ctx.saved_tensors, gradient)))
        return tuple(each.view_as(gradient) for each in found)


def _rms_norm(layer: Any, x: Tensor) -> Tensor:
    if x.device.type == "cpu" and x.dtype == torch.float32:  # On a CPU, torch's rms_norm is not fused.
        return _RmsNorm.apply(x.contiguous(), layer.weight, layer.variance_epsilon)
    return nn.functional.rms_norm(x, x.shape[-1:], layer.weight, layer.variance_epsilon)


def _feed_forward(layer: Any, x: Tensor) -> Tensor:
    return layer.down_proj(_SwiGlu.apply(layer.gate_proj(x), layer.up_proj(x)))


def _is_like(layer: nn.Module, model: type[nn.Module]) -> bool:
    """Returns whether the layer's `forward` has the same bytecode as that of the class `model`.

    transformers copies Llama's layers into other architectures under new names. Any that differs is left alone.
    """
    ours, theirs = (getattr(kind.forward, "__code__", None) for kind in (type(layer), model))
    parts = ("co_code", "co_names", "co_consts")
    return bool(ours and theirs) and all(getattr(ours, part) == getattr(theirs, part) for part in parts)


def fuse_layers(model: nn.Module) -> None:
    from transformers.activations import ACT2FN
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

    silu = (nn.SiLU, type(ACT2FN["silu"]))
    for layer in model.modules():
        fused: Callable[[Any, Tensor], Tensor] | None = None
        if _is_like(layer, LlamaRMSNorm):
            fused = _rms_norm
        elif _is_like(layer, LlamaMLP) and isinstance(layer.act_fn, silu):
            fused = _feed_forward
        elif type(layer) is nn.Linear and products.replaces_torch(layer.weight):
            linear.replace_forward(layer, in_place=False)
        if fused:
            layer.forward = functools.partial(fused, layer)
