"""The LM head fused with its softmax, computed in chunks of tokens forward and in blocks of the vocabulary backward.

Each row of the weight's gradient is thus one matrix product over all the tokens, which sums in fp32 and rounds once,
and no fp32 copy of the whole gradient is needed. What is summed over blocks is the hidden states' gradient, in fp32.

The softmax is taken of `scale * logits`, or with logit soft-capping, of `scale * tanh(squash * logits)`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from oarlock_learner.model.fused.compiled import Compiled
from oarlock_learner.model.fused.products import product

_ALIGNMENT = 256  # A GPU multiplies fastest at such widths.


def _softmax_statistics(logits: Tensor, targets: Tensor, scale: Tensor, squash: Tensor | None) -> tuple[Tensor, ...]:
    """Returns the log-probabilities, entropies, `is_top` and log-sum-exps, each [T], of logits [T, vocabulary]."""
    capped = logits.float() if squash is None else (logits.float() * squash).tanh_()
    top = capped.amax(-1)
    chosen = capped.gather(-1, targets[:, None])[:, 0]
    shifted = (capped - top[:, None]).mul_(scale)
    del capped
    exponentials = shifted.exp()
    totals = exponentials.sum(-1)
    entropy = totals.log() - shifted.mul_(exponentials).sum(-1) / totals
    return (chosen - top) * scale - totals.log(), entropy, chosen == top, top * scale + totals.log()


def _logit_gradient(
    logits: Tensor, targets: Tensor, scale: Tensor, squash: Tensor | None, by_token: Tensor
) -> tuple[Tensor]:
    """Returns the gradient [T, columns] of one vocabulary block of the logits.

    logits: [T, columns], the block. targets: [T], counted from its first column. by_token: [5, T, 1]: the
    log-probabilities, entropies and log-sum-exps, and the gradients of the first two.
    """
    logprobs, entropy, log_sums, for_logprobs, for_entropy = by_token.unbind()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    capped = logits.float() if squash is None else (logits.float() * squash).tanh_()
    # A target keeps its forward value: recomputed logits may round the other way, which would swamp a small 1 - p.
    log_p = torch.where(is_target, logprobs, (capped * scale).sub_(log_sums))
    slope = scale if squash is None else capped.square_().neg_().add_(1).mul_(scale * squash)
    del capped
    p = log_p.exp()
    gradient = log_p.add_(entropy).mul_(-for_entropy).sub_(for_logprobs).mul_(p)
    return (gradient.addcmul_(is_target, for_logprobs).mul_(slope).to(logits.dtype),)


def _statistics_example(is_capped: bool, logits: Tensor) -> tuple[Any, ...]:
    rows = torch.arange(len(logits), device=logits.device)
    targets = torch.where(rows % 2 == 0, logits.argmax(-1), rows % logits.shape[1])
    return logits, targets, *_factors(logits.device, 1.3, 0.1 if is_capped else None)


def _gradient_example(is_capped: bool, logits: Tensor) -> tuple[Any, ...]:
    arguments = _statistics_example(is_capped, logits)
    logprobs, entropy, _, log_sums = _softmax_statistics(*arguments)
    return *arguments, torch.stack([logprobs, entropy, log_sums, log_sums.sin(), log_sums.cos()])[..., None]


# Keyed by whether the logits are soft-capped, which compiles to different kernels.
softmax_statistics = {x: Compiled(_softmax_statistics, partial(_statistics_example, x)) for x in (False, True)}
logit_gradient = {x: Compiled(_logit_gradient, partial(_gradient_example, x)) for x in (False, True)}


def _factors(device: torch.device, *numbers: float | None) -> list[Tensor | None]:
    """Returns the numbers as scalar tensors, so that a new temperature does not trigger a recompile."""
    return [None if number is None else torch.full((), number, device=device) for number in numbers]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return product(hidden, weight.T) if bias is None else torch.addmm(bias, hidden, weight.T)


class BlockedHead(torch.autograd.Function):
    """Computes log-probabilities, entropies and `is_top`, each [T], from hidden states [T, width] and targets [T]."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scale: float,
        squash: float | None,
        chunk_tokens: int,
        train_entropy: bool,
    ) -> tuple[Tensor, ...]:
        ctx.factors = _factors(hidden.device, scale, squash)
        ctx.is_capped = squash is not None
        logit_gradient[ctx.is_capped].prepare(weight.T)  # Compile in the first pass, which is the startup probe.
        chunks = [
            softmax_statistics[ctx.is_capped](_logits(rows, weight, bias), ids, *ctx.factors)
            for rows, ids in zip(hidden.split(chunk_tokens), targets.split(chunk_tokens), strict=True)
        ]
        logprobs, entropy, is_top, log_sums = map(torch.cat, zip(*chunks, strict=True))
        ctx.save_for_backward(hidden, targets, torch.stack([logprobs, entropy, log_sums]))
        # The parameters themselves, whose data ZeRO-3 frees after this pass and gathers again for the backward one.
        ctx.parameters = (weight, bias)
        columns = max(1, chunk_tokens * len(weight) // max(1, len(hidden)))
        ctx.columns = columns - columns % _ALIGNMENT if _ALIGNMENT < columns < len(weight) else columns
        ctx.mark_non_differentiable(*([is_top] if train_entropy else [is_top, entropy]))
        return logprobs, entropy, is_top

    @staticmethod
    def backward(ctx: Any, for_logprobs: Tensor, for_entropy: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
        hidden, targets, statistics = ctx.saved_tensors
        weight, bias = ctx.parameters
        by_token = torch.cat([statistics, for_logprobs[None], for_entropy[None]])[..., None]
        for_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        for_weight = weight.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        for_bias = bias.new_empty(bias.shape) if ctx.needs_input_grad[2] else None
        for start in range(0, len(weight), ctx.columns):
            block = slice(start, start + ctx.columns)
            logits = _logits(hidden, weight[block], None if bias is None else bias[block])
            (gradient,) = logit_gradient[ctx.is_capped](logits, targets - start, *ctx.factors, by_token)
            del logits
            for_hidden += product(gradient, weight[block])
            if for_weight is not None:
                for_weight[block] = product(gradient.T, hidden)
            if for_bias is not None:
                for_bias[block] = gradient.sum(0)
            del gradient
        return for_hidden.to(hidden.dtype), for_weight, for_bias, None, None, None, None, None
