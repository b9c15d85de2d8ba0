"""Attention over a pack in one call of torch's variable-length FlashAttention, with each key held once.

Each node is one segment. Its keys are its own, and its queries are its own followed by all its descendants', so its
mask is causal from the top left. The kernel aligns its masks with the bottom right, where that same mask is the window
(0, unlimited) over the segment reversed. A query then has a partial result for its node and for each ancestor, and
their log-sums merge them. Given the merged output and log-sum, the backward kernel gives each segment's exact share of
the gradient.

P counts a pack's positions, R the query rows of all its segments, and N its nodes.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oarlock_learner.batching.micro_batch import Layout, Node
from oarlock_learner.batching.transfers import to_device

# What torch.nn.attention.varlen calls. That function gives no gradient for the log-sum, so it cannot be merged.
_forward = torch.ops.aten._flash_attention_forward.default
_backward = torch.ops.aten._flash_attention_backward.default

_CAUSAL = {"window_size_left": -1, "window_size_right": 0}
_REVERSED_CAUSAL = {"window_size_left": 0, "window_size_right": -1}


class Sharing(NamedTuple):
    """How the segments' query rows map to a pack's positions."""

    positions: Tensor  # [R], each row's position
    rows: Tensor  # [depth, P], each position's rows, padded with its first
    present: Tensor  # [depth, P, 1], fp32: 0 for that padding, else 1


class Segments(NamedTuple):
    query_edges: Tensor  # [N + 1], int32
    key_edges: Tensor  # [N + 1], int32
    # The most queries in a segment. Also passed as the most keys, because the kernel cuts an unlimited window to that.
    longest: int
    sharing: Sharing | None  # None where no node has an ancestor. Nothing is reversed then.


def takes_head_size(key_size: int, value_size: int) -> bool:
    return key_size == value_size and key_size % 8 == 0 and key_size <= 256


def cu_seqlens_of(lengths: Iterable[int], device: torch.device) -> Tensor:
    """Returns `cu_seqlens`: where each segment starts, and where the last one ends."""
    return to_device(torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)), device)


@functools.lru_cache(maxsize=1)  # All the layers of a pass ask for the same.
def segments_of(layout: tuple[Node, ...], device: torch.device) -> Segments:
    keys = np.array([node.length for node in layout])
    depth = 1 + max(len(node.ancestors) for node in layout)
    if depth == 1:
        both = cu_seqlens_of(keys, device)
        return Segments(both, both, int(keys.max()), None)

    queries = keys.copy()
    for node in layout:
        queries[list(node.ancestors)] += node.length
    positions = []
    rows = np.full((depth, keys.sum()), -1)
    next_row = queries.sum() - 1
    for node, start, count in zip(layout, keys.cumsum() - keys, queries, strict=True):
        positions.append(np.arange(start, start + count))
        rows[len(node.ancestors), start : start + count] = np.arange(next_row, next_row - count, -1)
        next_row -= count
    present = rows >= 0
    tables = (np.concatenate(positions)[::-1].copy(), np.where(present, rows, rows[0]), present[..., None].astype("f"))
    sharing = Sharing(*(to_device(torch.from_numpy(table), device) for table in tables))
    return Segments(
        cu_seqlens_of(queries[::-1], device), cu_seqlens_of(keys[::-1], device), int(queries.max()), sharing
    )


def _weighted_sum(parts: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Returns each position's weighted sum of its rows, as [P, heads, size].

    parts: [R, heads, size]. rows: [depth, P]. weights: [depth, P, heads or 1], fp32.
    """
    total = parts.index_select(0, rows[0]) * weights[0, ..., None]
    for level in range(1, len(rows)):
        total.addcmul_(parts.index_select(0, rows[level]), weights[level, ..., None])
    return total.to(parts.dtype)


def _sizes_and_mask(segments: Segments) -> tuple[Any, ...]:
    """Returns the arguments that follow the tensors in the forward and backward kernels. There is no dropout."""
    return segments.query_edges, segments.key_edges, segments.longest, segments.longest, 0.0, not segments.sharing


class _VarlenAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
        sharing = segments.sharing
        inputs = (q.index_select(0, sharing.positions), k.flip(0), v.flip(0)) if sharing else (q, k, v)
        ctx.segments = segments
        ctx.options = {"scale": scale, **(_REVERSED_CAUSAL if sharing else _CAUSAL)}
        out, log_sum, *random_state, _ = _forward(*inputs, *_sizes_and_mask(segments), False, **ctx.options)
        if sharing:
            log_sums = log_sum.T[sharing.rows] + sharing.present.log()  # [depth, P, heads]
            out = _weighted_sum(out, sharing.rows, log_sums.softmax(0))
            log_sum = log_sums.logsumexp(0).T
        ctx.save_for_backward(q, k, v, out, log_sum, *random_state)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sum, *random_state = ctx.saved_tensors
        sharing = ctx.segments.sharing
        if sharing:
            gradient, q, out = (each.index_select(0, sharing.positions) for each in (gradient, q, out))
            k, v = (each.flip(0) for each in (k, v))
            log_sum = log_sum.index_select(1, sharing.positions)
        inputs = (gradient.contiguous(), q, k, v, out, log_sum.contiguous())
        dq, dk, dv = _backward(*inputs, *_sizes_and_mask(ctx.segments), *random_state, **ctx.options)
        if sharing:
            return _weighted_sum(dq, sharing.rows, sharing.present), dk.flip(0), dv.flip(0), None, None
        return dq, dk, dv, None, None


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float) -> Tensor:
    """Computes packed attention in one variable-length FlashAttention call.

    query: [1, heads, P, size]. key, value: [1, key heads, P, size]. Returns [1, P, heads, size].
    """
    # Squeezed, since the backward pass of an index would fill a tensor with zeros and copy into it.
    q, k, v = (each.squeeze(0).transpose(0, 1).contiguous() for each in (query, key, value))
    return _VarlenAttention.apply(q, k, v, segments_of(tuple(layout), q.device), scale)[None]
