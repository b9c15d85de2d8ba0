"""Loads a model as a Policy, and proves on a probe text that the fast path gives the model's own numbers."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from oarlock_common.errors import InputError, describe
from oarlock_common.settings import JobSettings
from oarlock_learner import attention
from oarlock_learner.fused.layers import fuse_layers
from oarlock_learner.micro_batch import collate, sequence
from oarlock_learner.packing import Pack
from oarlock_learner.policy import Policy


def load_policy(settings: JobSettings, model_dir: str, probe_ids: Sequence[int], device: torch.device) -> Policy:
    policy = Policy(_load_model(settings, model_dir, device)).to(device)
    architecture = type(policy.model).__name__
    prompt, rest = probe_ids[: len(probe_ids) // 2], probe_ids[len(probe_ids) // 2 :]
    expected = plain_logprobs(policy.model, alone := [[sequence(prompt, rest)]], device)
    fuse_layers(policy.model)
    if not within_rounding(_fast_logprobs(policy, alone, device), expected, policy.model.dtype):
        raise InputError(f"{architecture} is not supported: it does more to its logits than apply its output layer.")
    if settings.loss.moe_aux_coef and not policy.has_experts:
        raise InputError(f"loss.moe_aux_coef is set, but {architecture} has no load-balancing loss. Remove it.")
    pack = [[sequence(rest, prompt)], [sequence(prompt, rest[::-1]), sequence(prompt, rest)]]
    _choose_attention(policy, settings, pack, device)
    return policy


def _load_model(settings: JobSettings, model_dir: str, device: torch.device) -> Any:
    dtype = torch.bfloat16 if settings.learner.dtype == "bf16" else torch.float32
    config = _without_dropout(AutoConfig.from_pretrained(model_dir))
    options: dict[str, Any] = {}
    # transformers' SDPA silently leaves out a cap on the attention scores, which vLLM applies.
    if settings.learner.attention == "eager" or getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"
    if settings.lora and settings.lora.quantize == "nf4":
        options["device_map"] = {"": device}
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    model, found = AutoModelForCausalLM.from_pretrained(
        model_dir, config=config, dtype=dtype, output_loading_info=True, **options
    )
    if missing := sorted(found["missing_keys"]):
        raise InputError(
            f"{settings.model} lacks {len(missing)} of a causal language model's tensors, such as {missing[0]}. "
            "Choose a model that generates text."
        )
    for module in model.modules():
        # On some CPUs, a 4-bit layer's first pass in evaluation mode repacks it for good, for inference only.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def _without_dropout(config: Any) -> Any:
    """With dropout, the learner would differ from the sampler, and a step would depend on its packing."""
    for section in (config, config.get_text_config()):
        for name, value in list(vars(section).items()):
            if isinstance(value, float) and re.search("dropout|pdrop|layerdrop|jitter", name):
                setattr(section, name, 0.0)
    return config


def _choose_attention(policy: Policy, settings: JobSettings, pack: Pack, device: torch.device) -> None:
    """Switches to packed attention, unless that would be wrong for this architecture."""
    model, learner = policy.model, settings.learner
    kernel = attention.choose_kernel(learner.attention, device, model.dtype)
    own = policy.attention = model.config._attn_implementation
    problem = _obstacle(model, settings.data.max_length or 0) if learner.packing else "learner.packing is off"
    if not problem:
        expected = plain_logprobs(model, pack, device)
        try:
            model.set_attn_implementation(attention.implementation(kernel))
            policy.packs, policy.attention = True, kernel
            if not within_rounding(_fast_logprobs(policy, pack, device), expected, model.dtype):
                problem = "packed sequences affect each other in this model"
        except (NotImplementedError, TypeError, ValueError) as error:
            problem = f"packing fails on this model ({describe(error)})"
        if problem:
            model.set_attn_implementation(own)
            policy.packs, policy.attention = False, own
    policy.unpacked_because = problem


def _obstacle(model: Any, max_length: int) -> str:
    """What rules packing out, and might not show on a short probe."""
    config = model.config.get_text_config()
    if not model.is_backend_compatible():
        return "this model's attention cannot be replaced"
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    if kinds - {"full_attention", "sliding_attention"}:
        return "this model has layers other than plain attention"
    if "sliding_attention" in kinds and (getattr(config, "sliding_window", None) or max_length) < max_length:
        return "this model's attention window is shorter than data.max_length"
    return ""


def within_rounding(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    return bool((found - expected).abs().mean() < (1e-3 if dtype == torch.float32 else 0.2))


@torch.no_grad()
def _fast_logprobs(policy: Policy, pack: Pack, device: torch.device) -> torch.Tensor:
    return policy(collate(pack, device)).logprobs


@torch.no_grad()
def plain_logprobs(model: Any, pack: Pack, device: torch.device) -> torch.Tensor:
    results = []
    for example in (example for tree in pack for example in tree):
        ids = torch.tensor([*example.prompt_ids, *example.completion_ids], device=device)
        logprobs = model(input_ids=ids[None, :-1], use_cache=False).logits[0].float().log_softmax(-1)
        results.append(logprobs.gather(-1, ids[1:, None])[-len(example.completion_ids) :, 0])
    return torch.cat(results)
