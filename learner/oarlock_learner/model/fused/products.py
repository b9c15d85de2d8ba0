"""Matrix products that use the faster of torch's two CPU libraries, MKL or oneDNN, for the CPU at hand."""

import contextlib
from pathlib import Path

import torch
from torch import Tensor

# With this few rows, as in the probe text, MKL takes half the time if the operands are swapped and transposed.
_FEW_ROWS = 48
_BLOCK_ROWS = 2048  # oneDNN cannot accumulate, so it makes blocks that are added while they are in the cache.


def _is_amd() -> bool:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as info:
        return "AuthenticAMD" in info.read(1000)
    return False


_HAS_ONEDNN = torch.backends.mkldnn.is_available()
# MKL does not use an AMD CPU's AVX-512, and runs at under half the rate. With only AVX2, it is the faster one.
# Chosen by the processor and not by timing, so that a replay rounds the same.
PREFERS_ONEDNN = _HAS_ONEDNN and _is_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Where oneDNN has no bf16, torch's own loops are many times slower than a product in fp32.
UPCASTS_BF16 = not (_HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def replaces_torch(weight: Tensor) -> bool:
    """Returns whether products with this weight are faster here than in torch's own linear layer."""
    return _needs_upcast(weight) or (PREFERS_ONEDNN and weight.device.type == "cpu")


def _needs_upcast(a: Tensor) -> bool:
    return UPCASTS_BF16 and a.device.type == "cpu" and a.dtype == torch.bfloat16


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    """Returns whether to call oneDNN directly. In bf16, torch uses it anyway."""
    return PREFERS_ONEDNN and a.device.type == "cpu" and a.dtype == torch.float32 and a.numel() * b.numel() > 0


def _add_upcast(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Adds a @ b to `total` in fp32, and returns it. It goes by tiles, so an LM head is never copied whole."""
    for rows, band in zip(a.split(_BLOCK_ROWS), total.split(_BLOCK_ROWS), strict=True):
        for columns, tile in zip(b.split(_BLOCK_ROWS, 1), band.split(_BLOCK_ROWS, 1), strict=True):
            sums = tile.float()
            for left, right in zip(rows.split(_BLOCK_ROWS, 1), columns.split(_BLOCK_ROWS), strict=True):
                sums.addmm_(left.float(), right.float())
            tile.copy_(sums)
    return total


def product(a: Tensor, b: Tensor) -> Tensor:
    """Returns a @ b, without autograd, for a: [..., k] and b: [k, n].

    The result is not a view, so a model may change it in place.
    """
    if _suits_onednn(a, b):
        dense = b if b.T.is_contiguous() else b.contiguous()
        return torch.ops.mkldnn._linear_pointwise(a, dense.T, None, "none", [], "").detach()
    out = a.new_empty(*a.shape[:-1], b.shape[1])
    rows = a.reshape(-1, a.shape[-1])
    results = out.view(-1, b.shape[1])
    if _needs_upcast(a):
        _add_upcast(results.zero_(), rows, b)
    elif len(rows) <= _FEW_ROWS and a.device.type == "cpu":
        results.copy_((b.T @ rows.T).T)
    else:
        torch.mm(rows, b, out=results)
    return out


def add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """Adds a @ b to `total` in place, and returns it. None counts as zero."""
    if _needs_upcast(a):
        return product(a, b) if total is None else _add_upcast(total, a, b)
    if not _suits_onednn(a, b):
        return a @ b if total is None else total.addmm_(a, b)
    if total is None and len(a) <= _BLOCK_ROWS:
        return product(a, b)
    total = a.new_zeros(len(a), b.shape[1]) if total is None else total
    for block, rows in zip(total.split(_BLOCK_ROWS), a.split(_BLOCK_ROWS), strict=True):
        block.add_(product(rows, b))
    return total
