"""A CPU stand-in for torch's variable-length FlashAttention kernels, which need a GPU.

It follows their documented mask, aligned with the last key, and the checks and window limits of their C++ entry points.
"""

import itertools

import torch

from oarlock_learner.model.fused import varlen


def _blocks(q, k, query_edges, key_edges, max_q, max_k, is_causal, scale, window_size_left, window_size_right):
    """Each segment's rows, columns and masked scores [heads, rows, columns]."""
    assert query_edges.dtype == key_edges.dtype == torch.int32 and q.stride(-1) == k.stride(-1) == 1
    assert (query_edges[-1], key_edges[-1]) == (len(q), len(k))
    assert max_q >= query_edges.diff().max() and max_k >= key_edges.diff().max()
    left, right = (-1 if side >= max_k else side for side in (window_size_left, 0 if is_causal else window_size_right))
    if left >= 0 or right >= 0:  # The other side of a window is then only as wide as the longest keys.
        left, right = (max_k if side < 0 else side for side in (left, right))
    for (q0, q1), (k0, k1) in zip(*(itertools.pairwise(e.tolist()) for e in (query_edges, key_edges)), strict=True):
        scores = torch.einsum("qhd,khd->hqk", q[q0:q1], k[k0:k1]) * scale
        diagonal = torch.arange(q1 - q0)[:, None] + (k1 - k0) - (q1 - q0)
        columns = torch.arange(k1 - k0)
        if left >= 0:
            scores = scores.masked_fill((columns < diagonal - left) | (columns > diagonal + right), -torch.inf)
        yield slice(q0, q1), slice(k0, k1), scores


def _exact(heads, *tensors):
    wide = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in tensors)
    return [each.repeat_interleave(heads // each.shape[1], 1) for each in wide]


def forward(q, k, v, query_edges, key_edges, max_q, max_k, dropout, is_causal, debug, **options):
    assert dropout == 0 and not debug
    dtype = q.dtype
    q, k, v = _exact(q.shape[1], q, k, v)
    out = torch.empty_like(q)
    log_sum = q.new_empty(q.shape[1], len(q))
    for rows, columns, scores in _blocks(q, k, query_edges, key_edges, max_q, max_k, is_causal, **options):
        log_sum[:, rows] = scores.logsumexp(-1)
        out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1).to(dtype).to(v.dtype), v[columns])
    return out.to(dtype), log_sum, torch.empty(2), torch.empty(()), torch.empty(0)


def backward(gradient, q, k, v, out, log_sum, query_edges, key_edges, max_q, max_k, dropout, is_causal, *_, **options):
    """Like the kernel, it trusts the output and the log-sum that it is given."""
    assert log_sum.shape == (q.shape[1], len(q)) and log_sum.is_contiguous() and out.dtype == gradient.dtype == q.dtype
    dtype, key_heads = q.dtype, k.shape[1]
    gradient, q, k, v, out = _exact(q.shape[1], gradient, q, k, v, out)
    dq, dk, dv = map(torch.empty_like, (q, k, v))
    for rows, columns, scores in _blocks(q, k, query_edges, key_edges, max_q, max_k, is_causal, **options):
        p = (scores - log_sum[:, rows, None]).exp()
        dp = torch.einsum("qhd,khd->hqk", gradient[rows], v[columns])
        ds = (p * (dp - (gradient[rows] * out[rows]).sum(-1).T[..., None])).to(dtype).to(p.dtype) * options["scale"]
        dq[rows] = torch.einsum("hqk,khd->qhd", ds, k[columns])
        dk[columns] = torch.einsum("hqk,qhd->khd", ds, q[rows])
        dv[columns] = torch.einsum("hqk,qhd->khd", p.to(dtype).to(p.dtype), gradient[rows])
    return dq.to(dtype), *(each.to(dtype).unflatten(1, (key_heads, -1)).sum(2) for each in (dk, dv))


def install(monkeypatch):
    monkeypatch.setattr(varlen, "_forward", forward)
    monkeypatch.setattr(varlen, "_backward", backward)
