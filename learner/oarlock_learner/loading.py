"""Loads a model as a Policy, and proves on a probe text that the fast path gives the model's own numbers."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from oarlock_common.errors import InputError, describe
from oarlock_common.settings import JobSettings
from oarlock_learner import attention
from oarlock_learner.micro_batch import collate, sequence
from oarlock_learner.packing import Pack
from oarlock_learner.policy import Policy


def load_policy(settings: JobSettings, model_dir: str, probe_ids: Sequence[int], device: torch.device) -> Policy:
    dtype = torch.bfloat16 if settings.learner.dtype == "bf16" else torch.float32
    config = _without_dropout(AutoConfig.from_pretrained(model_dir))
    # transformers' SDPA silently leaves out a cap on the attention scores, which vLLM applies.
    own_attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
    model, found = AutoModelForCausalLM.from_pretrained(
        model_dir, config=config, dtype=dtype, attn_implementation=own_attention, output_loading_info=True
    )
    if missing := sorted(found["missing_keys"]):
        raise InputError(
            f"{settings.model} lacks {len(missing)} of a causal language model's tensors, such as {missing[0]}. "
            "Choose a model that generates text."
        )
    policy = Policy(model).to(device)
    prompt, rest = probe_ids[: len(probe_ids) // 2], probe_ids[len(probe_ids) // 2 :]
    if not _agrees(policy, [[sequence(prompt, rest)]], device):
        raise InputError(
            f"{type(model).__name__} is not supported: it does more to its logits than apply its output layer."
        )
    pack = [[sequence(rest, prompt)], [sequence(prompt, rest[::-1]), sequence(prompt, rest)]]
    _choose_attention(policy, settings.data.max_length or 0, pack, device)
    return policy


def _without_dropout(config: Any) -> Any:
    """Dropout would make the learner's log-probabilities differ from those that the answers were sampled with."""
    for section in (config, config.get_text_config()):
        for name, value in list(vars(section).items()):
            if isinstance(value, float) and re.search("dropout|pdrop|layerdrop|jitter", name):
                setattr(section, name, 0.0)
    return config


def _choose_attention(policy: Policy, max_length: int, pack: Pack, device: torch.device) -> None:
    """Switches to packed attention, unless that would be wrong for this architecture."""
    model = policy.model
    policy.unpacked_because = _obstacle(model, max_length)
    if policy.unpacked_because:
        return
    expected, own_attention = _plain_logprobs(model, pack, device), model.config._attn_implementation
    try:
        model.set_attn_implementation(attention.NAME)
        if not _close(_fast_logprobs(policy, pack, device), expected, model.dtype):
            policy.unpacked_because = "packed sequences affect each other in it"
    except (NotImplementedError, TypeError, ValueError) as error:
        policy.unpacked_because = f"packing fails on it ({describe(error)})"
    if policy.unpacked_because:
        model.set_attn_implementation(own_attention)


def _obstacle(model: Any, max_length: int) -> str:
    """What rules packing out, and might not show on a short probe."""
    config = model.config.get_text_config()
    if not model.is_backend_compatible():
        return "its attention cannot be replaced"
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    if kinds - {"full_attention", "sliding_attention"}:
        return "it has layers other than plain attention"
    if "sliding_attention" in kinds and (getattr(config, "sliding_window", None) or max_length) < max_length:
        return "its attention window is shorter than data.max_length"
    return ""


def _agrees(policy: Policy, pack: Pack, device: torch.device) -> bool:
    expected = _plain_logprobs(policy.model, pack, device)
    return _close(_fast_logprobs(policy, pack, device), expected, policy.model.dtype)


def _close(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    return bool((found - expected).abs().mean() < (1e-3 if dtype == torch.float32 else 0.2))


@torch.no_grad()
def _fast_logprobs(policy: Policy, pack: Pack, device: torch.device) -> torch.Tensor:
    return policy(collate(pack, device)).logprobs


@torch.no_grad()
def _plain_logprobs(model: Any, pack: Pack, device: torch.device) -> torch.Tensor:
    results = []
    for example in (example for tree in pack for example in tree):
        ids = torch.tensor([*example.prompt_ids, *example.completion_ids], device=device)
        logprobs = model(input_ids=ids[None, :-1], use_cache=False).logits[0].float().log_softmax(-1)
        results.append(logprobs.gather(-1, ids[1:, None])[-len(example.completion_ids) :, 0])
    return torch.cat(results)
