"""Attention over a pack, one branch at a time, so that its cost follows the sequences' lengths and not the pack's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from oarlock_learner.micro_batch import Layout

NAME = "oarlock_packed"


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    pack_layout: Layout,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """A trunk attends causally to itself; a branch to its trunk, and causally to itself.

    query: [1, heads, P, size]. key, value: [1, key heads, P, size]. Returns [1, P, heads, size].
    """
    extras = [name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None]
    if extras or attention_mask is not None:
        raise NotImplementedError(f"its attention uses {extras[0] if extras else 'a mask of its own'}")
    repeats = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    # One split has one backward pass; a slice for each part would fill a whole pack with zeros each time.
    sizes = [size for trunk, branches in pack_layout for size in (trunk, *branches)]
    parts = zip(query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), strict=True)
    outputs = []
    for trunk, branches in pack_layout:
        trunk_q, trunk_k, trunk_v = next(parts)
        if trunk:
            outputs.append(scaled_dot_product_attention(trunk_q, trunk_k, trunk_v, is_causal=True, scale=scaling))
        for length in branches:
            q, k, v = next(parts)
            k, v = torch.cat([trunk_k, k], 2), torch.cat([trunk_v, v], 2)
            mask = causal_lower_right(length, trunk + length)
            outputs.append(scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scaling))
    return torch.cat(outputs, 2).transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, packed_attention)
