"""The output layer and its softmax, a chunk of tokens at a time, so that all the logits are never held."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from oarlock_learner.fused.products import add_product, product

# Logits in one chunk: 128 MiB in fp32. The last chunk is kept for the backward pass, which makes the others again.
CHUNK_LOGITS = 1 << 25
# A CPU takes a chunk through the softmax in pieces that stay in its cache.
_CPU_PIECE_LOGITS = 1 << 19


def _softmax_parts(hidden: Tensor, targets: Tensor, weight: Tensor, scale: float) -> tuple[Tensor, ...]:
    """Returns `slopes` [T, vocabulary], and [T] each of `totals`, log-probabilities, entropies and `is_top`.

    The gradient of a token's log-probability with respect to its scaled logits is -slopes / totals.
    """
    logits, pieces = product(hidden, weight.T).float(), []
    rows = max(2, _CPU_PIECE_LOGITS // len(weight)) if logits.device.type == "cpu" else max(1, len(logits))
    for z, ids in zip(logits.split(rows), targets[:, None].split(rows), strict=True):
        if scale != 1:
            z.mul_(scale)
        chosen = z.sub_(z.amax(-1, keepdim=True)).gather(-1, ids)[:, 0]
        exponentials = z.exp()
        totals, weighted = exponentials.sum(-1), z.mul_(exponentials).sum(-1)
        z.copy_(exponentials).scatter_add_(-1, ids, -totals[:, None])
        pieces.append((totals, chosen, weighted))
    totals, chosen, weighted = map(torch.cat, zip(*pieces, strict=True))
    return logits.to(weight.dtype), totals, chosen - totals.log(), totals.log() - weighted / totals, chosen == 0


def _chunks(tokens: int, size: int) -> Iterator[slice]:
    """The first is the short one, so that the last, which is kept, is whole."""
    return (slice(max(0, end - size), end) for end in reversed(range(tokens, 0, -size)))


class _FusedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, targets: Tensor, weight: Tensor, scale: float, size: int, in_place: bool
    ) -> tuple[Tensor, ...]:
        scores = []
        for chunk in _chunks(len(hidden), size):
            ctx.kept = None  # Before the next is made.
            parts = _softmax_parts(hidden[chunk], targets[chunk], weight, scale)
            ctx.kept, parts = parts[:2], parts[2:]
            scores.append(parts)
        ctx.save_for_backward(hidden, targets)
        # The parameter itself, whose data ZeRO-3 frees after this pass and gathers again for the backward one.
        ctx.weight, ctx.scale, ctx.size, ctx.in_place = weight, scale, size, in_place
        logprobs, entropy, is_top = map(torch.cat, zip(*scores, strict=True))
        ctx.mark_non_differentiable(entropy, is_top)
        return logprobs, entropy, is_top

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, targets), weight = ctx.saved_tensors, ctx.weight
        for_hidden, for_weight = torch.empty_like(hidden), weight.grad if ctx.in_place else None
        for chunk in reversed(list(_chunks(len(hidden), ctx.size))):
            slopes, totals = ctx.kept or _softmax_parts(hidden[chunk], targets[chunk], weight, ctx.scale)[:2]
            # Each token's factor goes on the narrow side of the products, and not on its row of `slopes`.
            factors, ctx.kept = (gradient[chunk] * -ctx.scale / totals)[:, None], None
            for_hidden[chunk] = product(slopes, weight) * factors
            if ctx.needs_input_grad[2]:
                for_weight = add_product(for_weight, slopes.T, (hidden[chunk] * factors).to(slopes.dtype))
            del slopes
        if ctx.in_place:
            weight.grad, for_weight = for_weight, None
        return for_hidden, None, for_weight, None, None, None


class ChunkedHead(nn.Module):
    """Shares the model's output weights. It is a module so that ZeRO-3 gathers them once, for all the chunks."""

    def __init__(self, linear: nn.Linear, config: Any) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.accumulates_in_place = False
        self.chunk_tokens = max(1, CHUNK_LOGITS // linear.out_features)
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._softcap = getattr(config, "final_logit_softcapping", None)

    def forward(self, hidden: Tensor, targets: Tensor, temperature: float, train_entropy: bool) -> tuple[Tensor, ...]:
        """hidden: [T, width]. targets: [T]. Returns [T] each of log-probabilities, entropies and `is_top`."""
        if not (train_entropy or self._softcap or self.bias is not None):
            options = (self._scale / temperature, self.chunk_tokens, self.accumulates_in_place)
            return _FusedHead.apply(hidden, targets, self.weight, *options)
        chunks = [
            checkpoint(self._by_autograd, *part, temperature, train_entropy, use_reentrant=False)
            for part in zip(hidden.split(self.chunk_tokens), targets.split(self.chunk_tokens), strict=True)
        ]
        return tuple(torch.cat(parts) for parts in zip(*chunks, strict=True))

    def _by_autograd(
        self, hidden: Tensor, targets: Tensor, temperature: float, train_entropy: bool
    ) -> tuple[Tensor, ...]:
        logits = nn.functional.linear(hidden, self.weight, self.bias).float()
        scale = self._scale
        if self._softcap:
            logits, scale = torch.tanh(logits * (scale / self._softcap)), self._softcap
        distribution = torch.log_softmax(logits * (scale / temperature), dim=-1)
        logprobs = distribution.gather(-1, targets[:, None])[:, 0]
        if not train_entropy:
            distribution = distribution.detach()
        return logprobs, -(distribution.exp() * distribution).sum(-1), distribution.detach().amax(-1) == logprobs
