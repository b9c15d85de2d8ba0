"""A causal language model that gives the log-probabilities of trained tokens, without ever holding all its logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from oarlock_learner.micro_batch import MicroBatch

# Logits in one chunk: 128 MiB in fp32.
CHUNK_LOGITS = 1 << 25


class TokenScores(NamedTuple):
    logprobs: Tensor  # [T], fp32
    entropy: Tensor  # [T], fp32


class ChunkedHead(nn.Module):
    """Shares the model's output weights. It is a module so that ZeRO-3 gathers them once, for all the chunks."""

    def __init__(self, linear: nn.Linear, config: Any) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self._chunk_tokens = max(1, CHUNK_LOGITS // linear.out_features)
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._softcap = getattr(config, "final_logit_softcapping", None)

    def forward(
        self, hidden: Tensor, targets: Tensor, temperature: float, train_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        """hidden: [T, width]. targets: [T]. A chunk's logits are dropped, and made again in the backward pass."""
        chunks = [
            checkpoint(self._chunk, *part, temperature, train_entropy, use_reentrant=False)
            for part in zip(hidden.split(self._chunk_tokens), targets.split(self._chunk_tokens), strict=True)
        ]
        return torch.cat([logprobs for logprobs, _ in chunks]), torch.cat([entropy for _, entropy in chunks])

    def _chunk(self, hidden: Tensor, targets: Tensor, temperature: float, train_entropy: bool) -> tuple[Tensor, Tensor]:
        logits = nn.functional.linear(hidden, self.weight, self.bias).float()
        scale = self._scale
        if self._softcap:
            logits, scale = torch.tanh(logits * (scale / self._softcap)), self._softcap
        distribution = torch.log_softmax(logits * (scale / temperature), dim=-1)
        logprobs = distribution.gather(-1, targets[:, None])[:, 0]
        if not train_entropy:
            distribution = distribution.detach()
        return logprobs, -(distribution.exp() * distribution).sum(-1)


class Policy(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.head = ChunkedHead(model.get_output_embeddings(), model.config.get_text_config())
        # Why the model must take one sequence in each pass, with its own attention. Empty if it takes packs.
        self.unpacked_because = "it has not been checked"

    def forward(self, batch: MicroBatch, temperature: float = 1.0, train_entropy: bool = False) -> TokenScores:
        packing = (
            {} if self.unpacked_because else {"position_ids": batch.position_ids[None], "pack_layout": batch.layout}
        )
        hidden = self.model.base_model(input_ids=batch.input_ids[None], use_cache=False, **packing)[0][0]
        return TokenScores(*self.head(hidden[batch.trained_positions], batch.targets, temperature, train_entropy))
