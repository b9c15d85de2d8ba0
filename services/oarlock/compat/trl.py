"""Translates TRL's `trl sft`, `dpo`, `kto` and `grpo` commands."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from oarlock.compat import common, hf_trainer
from oarlock.compat.rules import (
    LOGGING,
    PLACEMENT,
    SPEED,
    TOP_K,
    TOP_P,
    Needless,
    Refused,
    Table,
    To,
    Used,
    count,
    mapping,
    modules,
    number,
    numbers,
    one_of,
    switch,
    words,
)
from oarlock.compat.translation import Program, Translation

_LONGEST = 1 << 20
_NO_SUCH_TERM = Refused("there is no such term. Remove it")
_REWARDS: dict[str, dict[str, Any]] = {
    "accuracy_reward": {"use": "trl_accuracy"},
    "think_format_reward": {
        "use": "regex",
        "name": "format",
        "options": {"pattern": r"\A<think>(?!.*<think>).*</think>"},
    },
    "get_soft_overlong_punishment": {"use": "length", "options": {"max_tokens": 1280, "buffer": 256}},
}
_SCALES = one_of(group=True, true=True, none=False, false=False)
_AGGREGATIONS = one_of(
    dapo="token-mean", bnpo="token-mean", grpo="seq-mean-token-mean", dr_grpo="seq-mean-token-sum-norm"
)

_SHARED: Table = {
    "dataset_name": To("data.train"),
    "dataset_config": To("data.config"),
    "dataset_train_split": To("data.train_split"),
    "dataset_test_split": Used("data.eval_split", default="test"),
    "datasets": Refused("give one dataset_name, and then list the others under data.train in the job file"),
    "env": Used("", mapping, {}, "it goes to the job's environment, with --run"),
    "use_peft": Used("lora.rank", switch),
    "lora_r": To("lora.rank", count, 16),
    "lora_alpha": To("lora.alpha", number, 32),
    "lora_dropout": To("lora.dropout", number, 0.05),
    "lora_target_modules": Used("lora.rank lora.target_modules", modules, ["q_proj", "v_proj"]),
    "lora_task_type": Needless("it follows from the kind"),
    "load_in_4bit": To("lora.quantize", lambda value: "nf4" if switch(value) else None),
    "bnb_4bit_quant_type": Refused("4-bit weights are nf4", ("nf4",)),
    "use_bnb_nested_quant": Needless("their scales are always quantized too"),
    "load_in_8bit": Refused("use --load_in_4bit"),
    "use_rslora use_dora lora_modules_to_save lora_target_parameters": Refused("adapters are plain LoRA. Remove it"),
    "router_aux_loss_coef": To("loss.moe_aux_coef", number),
    "chat_template_path eos_token": Refused("save it with the model's tokenizer"),
    "pad_token": Needless("nothing is padded"),
    "disable_dropout": Needless("the model's dropout is always off"),
    "sync_ref_model": Refused("the reference stays as it is. Remove it"),
    "do_train do_eval": Needless("TRL does not read it either"),
    "precompute_ref_*": SPEED,
}
_LENGTH: Table = {
    "max_length max_seq_length": To("data.max_length", count, 1024),
    "truncation_mode": Refused("a long row loses its end", ("keep_start",)),
}
_SFT: Table = {
    "dataset_text_field": Used("data.text_key", default="text"),
    "completion_only_loss": Used("data.trained", switch),
    "assistant_only_loss": Used("data.trained", switch),
    "shuffle_dataset": Used("data.shuffle", switch),
    "loss_type": Refused("the loss is cross-entropy", ("nll", "chunked_nll")),
    "packing eval_packing": Refused(
        "it would make the batch count blocks. Rows are always packed, so remove it and raise the batch size"
    ),
}
_DPO: Table = {
    "beta": To("dpo.beta", number, 0.1),
    "loss_type": To("dpo.loss", one_of("sigmoid", "ipo")),
    "label_smoothing": Refused(
        "TRL's sigmoid loss ignores it. For smoothing, set dpo.label_smoothing in the job file", (0,)
    ),
    "rpo_alpha": To("dpo.nll_coef", number),
    "ld_alpha use_weighting loss_weights": _NO_SUCH_TERM,
    "f_divergence_type": Refused("the divergence is the reverse KL", ("reverse_kl",)),
}
_KTO: Table = {
    "train_sampling_strategy": To("data.shuffle", one_of(random=True, sequential=False), False),
    "beta": To("kto.beta", number, 0.1),
    "desirable_weight": To("kto.desirable_weight", number),
    "undesirable_weight": To("kto.undesirable_weight", number),
    "loss_type": Refused("the loss is KTO's own", ("kto",)),
}
_GRPO: Table = {
    "reward_funcs": Used("reward.use", words, []),
    "reward_model_name_or_path": Used("reward.use"),
    "reward_weights": Used("reward.use", numbers),
    "num_generations": To("rollout.group_size", count, 8),
    "max_completion_length": To("rollout.max_new_tokens", count, 512),
    "max_prompt_length": To("data.max_prompt_length", count, note="a longer prompt is dropped, and not cut"),
    "generation_batch_size": Used("train.batch_size", count),
    "steps_per_generation": Used("train.batch_size", count),
    "num_iterations": To("train.update_epochs", count),
    "temperature": To("rollout.temperature", number, 1),
    "top_p": TOP_P,
    "top_k min_p": TOP_K,
    "repetition_penalty generation_kwargs": Refused("sampling uses the temperature alone", (1,)),
    "chat_template_kwargs": To("data.chat_template_kwargs", mapping),
    "shuffle_dataset": To("data.shuffle", switch),
    "beta": To("kl.coef", number, 0),
    # On policy, k3 times the ratio has the gradient of k2.
    "use_bias_correction_kl": To("kl.estimator", lambda value: "k3+" if switch(value) else "k3", "k3+"),
    "epsilon": To("loss.clip_low", number, 0.2),
    "epsilon_high": To("loss.clip_high", number),
    "entropy_coef": To("loss.entropy_coef", number),
    "loss_type": To("loss.aggregation", _AGGREGATIONS, "token-mean"),
    "scale_rewards": To("loss.normalize_advantages", lambda value: _SCALES(str(value).lower())),
    "importance_sampling_level": To("loss.policy", one_of(token="clip", sequence="gspo")),
    "delta mask_truncated_completions use_adaptive_entropy off_policy_mask_threshold": _NO_SUCH_TERM,
    "top_entropy_quantile": Refused("every token is trained", (1,)),
    "use_vllm": Used("loss.importance", switch, note="sampling is always by vLLM"),
    "vllm_importance_sampling_correction": Used("loss.importance", switch, True),
    "vllm_importance_sampling_mode": Refused("weights are truncated by token", ("token_truncate",)),
    "vllm_importance_sampling_clip_max vllm_importance_sampling_cap": To("loss.importance_cap", number, 3),
    "vllm_tensor_parallel_size": To("rollout.tensor_parallel_size", count),
    "vllm_gpu_memory_utilization": Used("rollout.memory_share", number),
    "vllm_enable_sleep_mode": Used("rollout.take_turns", switch),
    "vllm_mode vllm_server_* vllm_group_port vllm_max_model_length ds3_gather_for_generation": PLACEMENT,
    "num_completions_to_print": LOGGING,
}


def _finish_shared(job: Translation, kind: str) -> int:
    value = job.value
    job["kind"] = kind
    job.environment |= {name: str(each) for name, each in value("env").items()}
    ranks = hf_trainer.finish(job, logging_steps=10)
    name = job.require("dataset_name")
    common.choose_gsm8k_config(job, [name] if name else [])
    if value("eval_strategy") != "no":
        job["data.eval"], job["data.eval_split"] = name, value("dataset_test_split")
    if job.is_null("max_length"):  # No limit but the model's.
        job["data.max_length"] = _LONGEST
    job["data.chat"] = False  # Only rows of messages get the chat template.
    job["lora.target_modules"] = value("lora_target_modules")
    if job["lora.quantize"] and not value("use_peft"):
        job.refuse("load_in_4bit", "4-bit weights can only take an adapter. Add --use_peft")
    common.use_lora(job, bool(value("use_peft")))
    job.resumes = str(value("resume_from_checkpoint")).lower() not in ("none", "false")
    return ranks


def _finish_sft(job: Translation) -> None:
    value = job.value
    _finish_shared(job, "sft")
    job["data.shuffle"] = True if value("shuffle_dataset") else job["data.shuffle"]
    row = common.first_row(job, job["data.train"] or "", split=job["data.train_split"])
    if row is None:
        job.notes.append("The data could not be read, so its rows are taken to be chats. For text, set kind=pretrain.")
    if row and "prompt" in row and "completion" in row:
        job["data.prompt_key"], job["data.response_key"] = "prompt", "completion"
        job["data.trained"] = "all" if value("completion_only_loss") is False else None
    elif row and value("dataset_text_field") in row and "messages" not in row:
        job["kind"], job["data.text_key"] = "pretrain", value("dataset_text_field")
        job.notes.append("A text that is longer than data.max_length is split, where TRL would lose its end.")
    elif not row or row.keys() & {"messages", "conversations"}:
        job["data.trained"] = None if value("assistant_only_loss") else "all"


def _finish_dpo(job: Translation) -> None:
    _finish_shared(job, "dpo")
    job["dpo.per_token"] = job["dpo.loss"] == "ipo" or None


def _finish_kto(job: Translation) -> None:
    _finish_shared(job, "kto")
    job.notes.append("KTO's baseline is over the whole step, so the micro-batch size cannot change it.")


def _reward_part(job: Translation, name: str) -> dict[str, Any]:
    module, _, function = name.rpartition(".")
    if name in _REWARDS:
        job.notes.append(f"{name} becomes the built-in `{_REWARDS[name]['use']}`; check it with `oarlock reward test`.")
        return dict(_REWARDS[name])
    if ".py:" in name:
        return {"use": name, "contract": "trl"}
    if not module or not (file := Path(*module.split(".")).with_suffix(".py")).is_file():
        job.refuse("reward_funcs", f"{name} is not {', '.join(_REWARDS)}, or a function of a module in this folder")
        return {"use": "math"}
    return {"use": f"{file}:{function}", "contract": "trl"}


def _finish_grpo(job: Translation) -> None:
    value = job.value
    ranks = _finish_shared(job, "grpo")
    model = value("reward_model_name_or_path")
    weights = value("reward_weights")
    parts = [{"use": f"model:{model}"}] * bool(model) + [_reward_part(job, name) for name in value("reward_funcs")]
    if not parts or len(weights or parts) != len(parts):
        job.refuse("reward_weights" if parts else "reward_funcs", "the job needs a reward, and one weight for each")
    job["reward.use"] = [
        part | {"weight": weight} for part, weight in zip(parts, weights or [1] * len(parts), strict=False)
    ]

    # TRL counts completions, and a step for each update. Here a batch counts prompts, and is one step.
    an_update = job["train.batch_size"]
    group = job["rollout.group_size"]
    accumulated = value("gradient_accumulation_steps")
    sampled = value("generation_batch_size") or an_update // accumulated * (
        value("steps_per_generation") or accumulated
    )
    if an_update % group or sampled % an_update:
        job.refuse("num_generations", "an update must hold whole groups, and a generation whole updates")
    job["train.batch_size"] = sampled // group
    job["train.mini_batch_size"] = an_update // group if sampled > an_update else None
    if (updates := max(1, sampled // an_update) * (job["train.update_epochs"] or 1)) > 1:
        for key in ("train.steps", "train.warmup_steps", "checkpoint.every", "eval.every"):
            job[key] = job[key] and -(-job[key] // updates)
        job.notes.append(f"A step holds {updates} of TRL's, so counts of steps are divided by that.")

    job["data.max_length"] = (job["data.max_prompt_length"] or 1024) + job["rollout.max_new_tokens"]
    job.notes.append("A prompt that fills data.max_length is dropped, and counted.")
    job["rollout.max_staleness"], job["loss.advantage_eps"], job.tree["loss"]["dual_clip"] = 0, 1e-4, None
    job["loss.clip_high"] = job["loss.clip_low"] if job["loss.clip_high"] is None else job["loss.clip_high"]
    job["loss.importance"] = "token" if value("use_vllm") and value("vllm_importance_sampling_correction") else "none"
    if job["loss.importance"] == "token":
        job.notes.append("Importance weights are truncated for each token, where TRL would mask whole completions.")
    if job["data.eval"]:
        job["eval.temperature"], job["eval.samples"] = job["rollout.temperature"], group
    common.share_devices(job, ranks, value("vllm_gpu_memory_utilization"), bool(value("vllm_enable_sleep_mode")))


def _program(lr: float, table: Table, finish: Callable[[Translation], None]) -> Program:
    return Program(hf_trainer.table(lr) | _SHARED | table, finish)


PROGRAMS = {
    "sft": _program(2e-5, _LENGTH | _SFT, _finish_sft),
    "dpo": _program(1e-6, _LENGTH | _DPO, _finish_dpo),
    "kto": _program(1e-6, _LENGTH | _KTO, _finish_kto),
    "grpo": _program(1e-6, _GRPO, _finish_grpo),
}
