"""Attention over a pack on a CPU, with no mask and no copy of the keys.

The pairs of positions that attend to each other fall into blocks: a triangle for each node, and a rectangle from its
descendants to it. SDPA's kernel gives each block's output and the log of its softmax's sum, from which the whole
softmax follows. Given the whole output and sum, its backward pass gives each block's exact share of the gradient.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from oarlock_learner.batching.micro_batch import Layout

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def equal_runs(layout: Layout) -> Iterator[tuple[slice, int]]:
    """Yields each run of adjacent equal-length nodes, which make one batch, as its positions and its node count."""
    start = 0
    for length, run in itertools.groupby(node.length for node in layout):
        count = len(list(run))
        yield slice(start, start := start + count * length), count


def _rectangles(layout: Layout) -> Iterator[tuple[slice, slice]]:
    """Yields the query and key positions of each block in which a node's descendants attend to it."""
    edges = [0, *itertools.accumulate(node.length for node in layout)]
    last_below = {ancestor: index for index, node in enumerate(layout) for ancestor in node.ancestors}
    for index, last in last_below.items():
        yield slice(edges[index + 1], edges[last + 1]), slice(edges[index], edges[index + 1])


def _batch(tensor: Tensor, positions: slice, count: int) -> Tensor:
    """Returns a [count, heads, length, ...] view of some positions of a [1, heads, P, ...] tensor."""
    return tensor[0, :, positions].unflatten(1, (count, -1)).transpose(0, 1)


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float) -> Tensor:
        _, heads, length, size = q.shape
        exact = torch.promote_types(q.dtype, torch.float32)
        out = q.new_empty(1, length, heads, size, dtype=exact).transpose(1, 2)
        log_sum = q.new_empty(1, length, heads, dtype=exact).transpose(1, 2)
        for place in equal_runs(layout):
            found = _forward(*(_batch(x, *place) for x in (q, k, v)), is_causal=True, scale=scale)
            for whole, part in zip((out, log_sum), found, strict=True):
                _batch(whole, *place).copy_(part)
        for rows, columns in _rectangles(layout):
            part, part_sum = _forward(q[:, :, rows], k[:, :, columns], v[:, :, columns], scale=scale)
            out[:, :, rows].lerp_(part.to(exact), (part_sum - log_sum[:, :, rows]).sigmoid_()[..., None])
            log_sum[:, :, rows] = log_sum[:, :, rows].logaddexp(part_sum)
        out = out.transpose(1, 2).to(q.dtype)
        ctx.save_for_backward(q, k, v, out, log_sum)
        ctx.layout = layout
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sum = ctx.saved_tensors
        gradient = gradient.contiguous().transpose(1, 2)
        out = out.transpose(1, 2)
        dq, dk, dv = map(torch.empty_like, (q, k, v))
        for place in equal_runs(ctx.layout):
            inputs = (_batch(x, *place) for x in (gradient, q, k, v, out, log_sum))
            for whole, part in zip((dq, dk, dv), _backward(*inputs, 0.0, True, scale=ctx.scale), strict=True):
                _batch(whole, *place).copy_(part)
        for rows, columns in _rectangles(ctx.layout):
            asking = (slice(None), slice(None), rows)
            asked = (slice(None), slice(None), columns)
            block = (gradient[asking], q[asking], k[asked], v[asked], out[asking], log_sum[asking])
            parts = _backward(*block, 0.0, False, scale=ctx.scale)
            for whole, part in zip((dq[asking], dk[asked], dv[asked]), parts, strict=True):
                whole.add_(part)
        return dq, dk, dv, None, None


def block_attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float) -> Tensor:
    """Computes packed attention on a CPU, block by block.

    query: [1, heads, P, size]. key, value: [1, key heads, P, size]. Returns [1, P, heads, size].
    """
    # The kernel takes any strides but the last, which it assumes to be 1.
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    return _BlockAttention.apply(q, k, v, layout, scale)
