"""GRPO's gradient in plain transformers and PEFT, on whole, padded sequences. It shares no code with the learner."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from oarlock_common.config.settings import JobSettings
from oarlock_protos.v1.learner_pb2 import Example


def load(folder: Path, device: str, dtype: torch.dtype, settings: JobSettings | None = None) -> Any:
    """Returns the model, with the adapter and the gradient checkpointing that `settings` ask for."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).train()
    if settings and settings.learner.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if settings and settings.lora:
        config = LoraConfig(r=settings.lora.rank, lora_alpha=settings.lora.alpha, target_modules="all-linear")
        return get_peft_model(model, config, autocast_adapter_dtype=False)
    return model


def trained(model: Any) -> dict[str, Tensor]:
    """Returns the parameters that are trained, under the names that their files use."""
    return {name.replace(".default", ""): each for name, each in model.named_parameters() if each.requires_grad}


def logprobs(model: Any, rows: Sequence[Example]) -> list[Tensor]:
    """Returns the log-probabilities of each row's completion. Rows are right-padded, so they need no attention mask."""
    ids = pad_sequence([torch.tensor([*row.prompt_ids, *row.completion_ids]) for row in rows], batch_first=True)
    ids = ids.to(model.device)
    start = min(len(row.prompt_ids) for row in rows)
    logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=ids.shape[1] - start).logits
    found = logits.float().log_softmax(-1).gather(-1, ids[:, start:, None])[..., 0]
    return [
        each[len(row.prompt_ids) - start :][: len(row.completion_ids)] for each, row in zip(found, rows, strict=True)
    ]


def _micro_batches(examples: Sequence[Example], max_tokens: int) -> Iterator[list[Example]]:
    """Yields micro-batches of rows of similar length, so that there is little padding."""
    left = sorted(examples, key=lambda row: -len(row.prompt_ids) - len(row.completion_ids))
    while left:
        count = max(1, max_tokens // (len(left[0].prompt_ids) + len(left[0].completion_ids)))
        yield left[:count]
        left = left[count:]


def backward(model: Any, examples: Sequence[Example], settings: JobSettings, reference: Any = None) -> Tensor:
    """Adds the gradient of an on-policy update to `.grad`, and returns the mean KL estimate, if it has a reference."""
    tokens = sum(len(example.completion_ids) for example in examples)
    total_kl = torch.zeros((), device=model.device)
    for rows in _micro_batches(examples, settings.learner.micro_batch_tokens):
        found = logprobs(model, rows)
        loss = -torch.stack([row.advantage * each.sum() for row, each in zip(rows, found, strict=True)]).sum()
        if reference:
            with torch.no_grad():
                expected = torch.cat(logprobs(reference, rows))
            log_ratio = expected - torch.cat(found)
            kl = (log_ratio.exp() - log_ratio - 1).clamp(max=10).sum()
            loss = loss + settings.kl.coef * kl
            total_kl += kl.detach()
        (loss / tokens).backward()
    return total_kl / tokens
