"""Translates OpenRLHF's SFT, reward-model, DPO, KTO and PRM commands, with flat flags or dotted ones."""

import os
from typing import Any

from oarlock.compat import common
from oarlock.compat.rules import (
    ATTENTION,
    LOGGING,
    MEMORY,
    PLACEMENT,
    PRECISION,
    SPEED,
    Needless,
    Refused,
    Secret,
    Table,
    To,
    Used,
    count,
    interval,
    limit,
    modules,
    number,
    numbers,
    one_of,
    paths,
    switch,
    text,
    whole,
    words,
)
from oarlock.compat.translation import Program, Translation

_SCHEDULES = one_of("cosine_with_min_lr", "cosine", "linear", "constant", "constant_with_warmup")
_NO_ADAM = Refused("the optimizer is AdamW", ("adam", "adamw"))

SHARED: Table = {
    "save_path ckpt.output_dir": To("output_dir", default="./ckpt", note="the model is in its model/"),
    "seed train.seed": To("seed", whole, 42),
    "use_ms": Used("hub", switch),
    "eval_dataset eval.dataset": Used("data.eval", paths),
    "eval_split eval.split": Used("data.eval_split", default="train"),
    "eval_steps eval.steps": Used("eval.every eval.each_epoch", interval, 0),
    "apply_chat_template data.apply_chat_template": To("data.chat", switch, False),
    "tokenizer_chat_template data.tokenizer_chat_template": Refused("save the template with the model's tokenizer"),
    "adam_betas adam.betas actor.adam.betas": To("train.betas", numbers, [0.9, 0.95]),
    "adam.eps actor.adam.eps": To("train.eps", number),
    "l2 adam.weight_decay actor.adam.weight_decay": To("train.weight_decay", number, 0, common.DECAY),
    "optim actor.optim critic.optim": _NO_ADAM,
    "lr_scheduler actor.lr_scheduler": Used("train.schedule train.min_lr_ratio", _SCHEDULES, "cosine_with_min_lr"),
    "min_lr_ratio actor.min_lr_ratio": Used("train.min_lr_ratio", number, 0.1),
    "lr_warmup_ratio actor.lr_warmup_ratio": To("train.warmup_ratio", number, 0.03),
    "max_norm actor.max_norm": To("train.max_grad_norm", number, 1),
    "aux_loss_coef model.aux_loss_coef actor.aux_loss_coef": To("loss.moe_aux_coef", number),
    "zero_stage ds.zero_stage": To("learner.zero_stage", whole),
    "adam_offload ds.adam_offload": To("learner.offload_optimizer", switch),
    "ring_attn_size ds.ring_attn_size": To("learner.sequence_parallel", count),
    "gradient_checkpointing model.gradient_checkpointing_enable actor.gradient_checkpointing_enable": To(
        "learner.gradient_checkpointing", switch
    ),
    "lora_rank ds.lora.rank": To("lora.rank", whole),
    "lora_alpha ds.lora.alpha": To("lora.alpha", number, 16),
    "lora_dropout ds.lora.dropout": To("lora.dropout", number),
    "target_modules ds.lora.target_modules": To("lora.target_modules", modules),
    "load_in_4bit ds.load_in_4bit": Used("lora.quantize", switch),
    "save_steps ckpt.save_steps": To("checkpoint.every", interval, 0, "the last step is always saved"),
    "max_ckpt_num ckpt.max_num": To("checkpoint.keep", count, 3),
    "load_checkpoint ckpt.load_enable": Used("", switch, False, "a run in the folder is resumed"),
    "ckpt_path ckpt.path": Needless("checkpoints are in the run folder"),
    "max_ckpt_mem ckpt.max_mem": Needless("checkpoint.keep bounds their size"),
    "save_hf_ckpt ckpt.save_hf disable_ds_ckpt ckpt.disable_ds use_ds_universal_ckpt ds.use_universal_ckpt": Needless(
        "any checkpoint can be resumed on any number of ranks, and `oarlock export` makes a model of it"
    ),
    "use_wandb logger.wandb.key": Secret("WANDB_API_KEY"),
    "wandb_org logger.wandb.org": To("track.entity"),
    "wandb_project logger.wandb.project": To("track.project"),
    "wandb_run_name logger.wandb.run_name": To("track.name"),
    "wandb_group logger.wandb.group": Used("", note="it goes to WANDB_RUN_GROUP, with --run"),
    "use_tensorboard logger.tensorboard_dir": Used("track.tensorboard", note="events are in the run's tensorboard/"),
    "logging_steps logger.logging_steps": LOGGING,
    "micro_train_batch_size train.micro_batch_size": MEMORY,
    "bf16 param_dtype ds.param_dtype": PRECISION,
    "flash_attn attn_implementation ds.attn_implementation packing_samples ds.packing_samples": ATTENTION,
    "local_rank ds_tensor_parallel_size ds.tensor_parallel_size": PLACEMENT,
    "full_determinism train.full_determinism_enable": Needless("every random choice follows from the seed"),
    "zpg ds.zpg overlap_comm ds.overlap_comm grad_accum_dtype ds.grad_accum_dtype deepcompile ds.deepcompile "
    "*gradient_checkpointing*reentrant use_liger_kernel ds.use_liger_kernel ring_head_stride ds.ring_attn_head_stride "
    "*dataloader_num_workers *disable_fast_tokenizer": SPEED,
}


def _from_a_file(lr: float, max_length: int, epochs: int) -> Table:
    return SHARED | {
        "pretrain model.model_name_or_path": To("model"),
        "dataset data.dataset": Used("data.train", paths),
        "dataset_probs data.dataset_probs": Used("data.train", numbers),
        "dataset_split train_split data.dataset_split": To("data.train_split"),
        "max_len data.max_len": To("data.max_length", count, max_length),
        "max_samples data.max_samples": To("data.limit", limit, 1_000_000),
        "train_batch_size train.batch_size": To("train.batch_size", count, 128),
        "max_epochs train.max_epochs": To("train.epochs", count, epochs),
        "learning_rate adam.lr": To("train.lr", number, lr),
    }


def _prompts(template: str | None) -> Table:
    return {
        "input_key data.input_key": To("data.prompt_key", default="input"),
        "output_key data.output_key": To("data.response_key"),
        "input_template data.input_template": Used("data.template", text, template),
    }


_USER_AND_ASSISTANT = "User: {}\nAssistant: "
_PAIRS: Table = {
    "prompt_key data.prompt_key": To("data.prompt_key"),
    "chosen_key data.chosen_key": To("data.chosen_key"),
    "rejected_key data.rejected_key": To("data.rejected_key"),
    "input_template data.input_template": Used("data.template"),
}
REFERENCE: Table = {
    "ref_pretrain ref.model_name_or_path": To("reference.model"),
    "ref_offload ref.offload ref_reward_offload": To("reference.offload", switch),
}
SCORE_HEAD: Table = {"value_head_prefix ds.value_head_prefix": Refused("the head is named `score`", ("score",))}
_SFT: Table = {
    "multiturn data.multiturn": Used("data.trained", switch),
    "pretrain_mode model.pretrain_mode_enable": Used(
        "kind", switch, note="a long text is split, and gets an end token"
    ),
}
_REWARD_MODEL: Table = {
    "loss model.loss_type": Used("data.margin_key", default="sigmoid", note="every type is the same loss"),
    "margin_loss model.margin_loss_enable": Used("data.margin_key", switch),
    "compute_fp32_loss model.compute_fp32_loss_enable": Needless("the loss is always in fp32"),
}
_DPO: Table = {
    "beta model.beta": To("dpo.beta", number, 0.1),
    "ipo model.ipo_enable": To("dpo.loss", lambda value: "ipo" if switch(value) else None),
    "label_smoothing model.label_smoothing": To("dpo.label_smoothing", number),
    "nll_loss_coef model.nll_loss_coef": To("dpo.nll_coef", number),
}
_KTO: Table = {
    "label_key": To("data.label_key", default="label"),
    "beta": To("kto.beta", number, 0.01),
    "desirable_loss_weight": To("kto.desirable_weight", number),
    "undesirable_loss_weight": To("kto.undesirable_weight", number),
}
_PRM: Table = {
    "input_key": To("data.prompt_key", default="input"),
    "label_key": To("data.label_key", default="label"),
    "placeholder_token": To("prm.placeholder"),
    "reward_tokens": To("prm.reward_tokens", words, note="the good one must be first"),
}


def _sources(names: list[str], weights: list[float] | None = None) -> Any:
    sources: list[Any] = []
    for name, weight in zip(names, weights or [0.0] * len(names), strict=False):
        path, _, directory = (name, "", "") if os.path.exists(name) else name.partition("@")
        source = {"path": path, "directory": directory or None, "weight": weight if len(names) > 1 else None}
        sources.append(
            {key: value for key, value in source.items() if value} if directory or source["weight"] else path
        )
    return common.one_or_list(sources)


def finish_shared(job: Translation) -> None:
    value = job.value
    job.require("pretrain")
    names = job.require("dataset") or []
    weights = value("dataset_probs")
    if weights and len(weights) != len(names):
        job.refuse("dataset_probs", "it needs one number for each dataset")
    job["hub"], job["data.train"] = "modelscope" if value("use_ms") else None, _sources(names, weights)
    common.choose_gsm8k_config(job, names)
    if value("eval_dataset"):
        job["data.eval"], job["data.eval_split"] = _sources(value("eval_dataset")), value("eval_split")
        job["eval.every"] = value("eval_steps")
    if (template := value("input_template")) and not job["data.chat"]:
        if "{}" not in template:
            job.refuse("input_template", "it has no {} for the prompt, and OpenRLHF would drop it. Add one")
        job["data.template"] = template.replace("\\n", "\n")
        job.notes += ["The template's \\n is taken as a line break."] * ("\\n" in template)

    schedule = value("lr_scheduler")
    job["train.schedule"] = schedule.partition("_")[0]
    job["train.min_lr_ratio"] = value("min_lr_ratio") if schedule == "cosine_with_min_lr" else None
    if schedule == "constant":  # In transformers it has no warm-up.
        job["train.warmup_ratio"] = None
    job["lora.quantize"] = "nf4" if value("load_in_4bit") else None
    if value("load_in_4bit") and not job["lora.rank"]:
        job.refuse("load_in_4bit", "4-bit weights can only take an adapter. Give a LoRA rank")
    common.use_lora(job, bool(job["lora.rank"]))
    common.use_trackers(job, ["wandb"] * bool(value("use_wandb")) + ["tensorboard"] * bool(value("use_tensorboard")))
    job.environment |= {"WANDB_RUN_GROUP": value("wandb_group")} if value("wandb_group") else {}
    job.resumes = value("load_checkpoint")
    job.notes.append("An epoch's last rows make a short batch, where OpenRLHF would drop them.")


def _program(kind: str, table: Table) -> Program:
    def finish(job: Translation) -> None:
        value = job.value
        job["kind"] = kind
        finish_shared(job)
        common.use_devices(job, job.command.processes)
        job["eval.each_epoch"] = bool(job["data.eval"] and not value("eval_steps")) or None
        if kind == "prm":
            job.require("placeholder_token")
        elif value("pretrain_mode"):
            job["kind"], job["data.text_key"] = "pretrain", job["data.prompt_key"]
            job["data.prompt_key"] = job["data.response_key"] = job["data.template"] = job["data.chat"] = None
        elif not job["data.chat"]:
            job.notes.append(
                "A response's first word is always trained, and its end token has no space before it. OpenRLHF adds "
                "that space, and could lose that word to a template's last space."
            )
        if job["kind"] == "sft" and job["data.chat"] and not value("multiturn"):
            job["data.trained"] = "last"
        if str(job["data.prompt_key"]).lower() == "instruction":
            job.notes.append("A row's `input`, which OpenRLHF would leave out, follows its instruction.")
        if value("margin_loss") and value("loss") == "sigmoid":
            job["data.margin_key"] = "margin"
        if kind == "kto":
            job.notes.append("KTO's baseline is over the whole step, so the micro-batch size cannot change it.")

    return Program(table, finish)


PROGRAMS = {
    "sft": _program("sft", _from_a_file(5e-6, 2048, 2) | _prompts(_USER_AND_ASSISTANT) | _SFT),
    "rm": _program("reward_model", _from_a_file(9e-6, 512, 1) | _PAIRS | SCORE_HEAD | _REWARD_MODEL),
    "dpo": _program("dpo", _from_a_file(1e-5, 512, 1) | _PAIRS | REFERENCE | _DPO),
    "kto": _program("kto", _from_a_file(1e-5, 2048, 1) | _prompts(_USER_AND_ASSISTANT) | REFERENCE | _KTO),
    "prm": _program("prm", _from_a_file(1e-6, 2048, 1) | _PRM),
}
