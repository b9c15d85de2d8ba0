"""A causal language model that gives the log-probabilities of trained tokens, without ever holding all its logits."""

import sys
from typing import Any, NamedTuple

from torch import Tensor, nn

from oarlock_learner.fused.head import ChunkedHead
from oarlock_learner.micro_batch import MicroBatch


class TokenScores(NamedTuple):
    logprobs: Tensor  # [T], fp32
    entropy: Tensor  # [T], fp32
    is_top: Tensor  # [T], whether the target was the likeliest token
    balance_loss: Tensor | None = None  # A scalar, for a mixture of experts


class Policy(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.head = ChunkedHead(model.get_output_embeddings(), model.config.get_text_config())
        self.attention = ""  # The kernel's name.
        self.packs = False  # If not, the model takes one sequence in each pass, with its own attention.
        self.unpacked_because = ""

    def forward(
        self, batch: MicroBatch, temperature: float = 1.0, train_entropy: bool = False, balance: bool = False
    ) -> TokenScores:
        options: dict[str, Any] = {"output_router_logits": True} if balance else {}
        if self.packs:
            options |= {"position_ids": batch.position_ids[None], "pack_layout": batch.layout}
        output = self.model.base_model(input_ids=batch.input_ids[None], use_cache=False, **options)
        logprobs, entropy, is_top = self.head(
            output[0][0, batch.trained_positions], batch.targets, temperature, train_entropy
        )
        return TokenScores(logprobs, entropy, is_top, self._balance_loss(output.router_logits) if balance else None)

    @property
    def has_experts(self) -> bool:
        return hasattr(self._architecture, "load_balancing_loss_func") and hasattr(self.model, "num_experts_per_tok")

    @property
    def _architecture(self) -> Any:
        return sys.modules[type(self.model).__module__]

    def _balance_loss(self, router_logits: tuple[Tensor, ...]) -> Tensor:
        """The architecture's own loss, over all of this pass's tokens."""
        model = self.model
        return self._architecture.load_balancing_loss_func(router_logits, model.num_experts, model.num_experts_per_tok)
