"""The names that TRL, veRL and OpenRLHF have for settings, for advice on a key that is not one of Oarlock's."""

_PEERS = {
    "train.lr": "learning_rate actor_learning_rate",
    "train.steps": "max_steps total_training_steps num_steps",
    "train.epochs": "num_train_epochs total_epochs max_epochs num_epochs num_episodes",
    "train.batch_size": "train_batch_size rollout_batch_size per_device_train_batch_size global_batch_size",
    "train.mini_batch_size": "ppo_mini_batch_size",
    "train.update_epochs": "num_iterations ppo_epochs num_ppo_epochs",
    "train.schedule": "lr_scheduler_type lr_scheduler warmup_style",
    "train.warmup_steps": "lr_warmup_steps",
    "train.warmup_ratio": "lr_warmup_ratio lr_warmup_steps_ratio",
    "train.betas": "adam_beta1 adam_beta2 adam_betas",
    "train.eps": "adam_epsilon",
    "train.weight_decay": "l2",
    "train.max_grad_norm": "grad_clip max_norm clip_grad",
    "kl.coef": "beta kl_coef kl_loss_coef init_kl_coef",
    "kl.estimator": "kl_estimator kl_loss_type kl_penalty",
    "kl.in_reward": "use_kl_in_reward use_kl_loss",
    "kl.target": "kl_target target_kl",
    "loss.advantage": "adv_estimator advantage_estimator",
    "loss.clip_low": "epsilon clip_ratio clip_ratio_low eps_clip cliprange",
    "loss.clip_high": "epsilon_high clip_ratio_high",
    "loss.dual_clip": "clip_ratio_c",
    "loss.aggregation": "loss_agg_mode loss_type",
    "loss.entropy_coef": "entropy_coeff entropy_loss_coef",
    "critic.lr": "critic_learning_rate",
    "critic.value_clip": "cliprange_value",
    "rollout.group_size": "n num_generations n_samples_per_prompt num_samples",
    "rollout.max_new_tokens": "max_completion_length max_response_length response_length generate_max_len max_tokens",
    "rollout.replicas": "vllm_num_engines num_engines",
    "rollout.tensor_parallel_size": "tensor_model_parallel_size vllm_tensor_parallel_size",
    "rollout.memory_share": "gpu_memory_utilization vllm_gpu_memory_utilization",
    "rollout.max_sequences": "max_num_seqs",
    "rollout.keep_special_tokens": "skip_special_tokens",
    "rollout.dynamic_sampling": "filter_groups dynamic_filtering",
    "learner.ranks": "n_gpus_per_node nproc_per_node num_processes num_gpus",
    "learner.dtype": "bf16 torch_dtype mixed_precision",
    "learner.micro_batch_tokens": "gradient_accumulation_steps micro_batch_size micro_train_batch_size "
    "ppo_micro_batch_size_per_gpu ppo_max_token_len_per_gpu",
    "learner.sequence_parallel": "ulysses_sequence_parallel_size ring_attn_size",
    "learner.offload_optimizer": "adam_offload optimizer_offload",
    "learner.attention": "attn_implementation",
    "learner.packing": "packing_samples use_remove_padding",
    "lora.rank": "r lora_r lora_rank",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.quantize": "load_in_4bit",
    "model": "model_name_or_path model_name pretrain",
    "data.train": "dataset dataset_name train_files prompt_data",
    "data.eval": "val_files eval_dataset",
    "data.prompt_key": "input_key",
    "data.max_length": "max_seq_length max_len max_model_len cutoff_len",
    "data.max_prompt_length": "prompt_max_len",
    "data.chat_template": "chat_template_path custom_chat_template",
    "data.limit": "max_samples",
    "reward.use": "reward_funcs custom_reward_function remote_rm_url",
    "eval.every": "eval_steps test_freq",
    "eval.samples": "num_generations_eval eval_n_samples_per_prompt",
    "eval.metric": "metric_for_best_model",
    "checkpoint.every": "save_steps save_freq",
    "checkpoint.keep": "save_total_limit max_ckpt_num max_actor_ckpt_to_keep",
    "checkpoint.keep_best": "load_best_model_at_end",
    "track.wandb": "report_to logger use_wandb",
    "track.project": "project_name wandb_project",
    "track.name": "experiment_name run_name",
}
_OURS = {theirs: ours for ours, names in _PEERS.items() for theirs in names.split()}


def our_name(key: str, kind: str) -> str | None:
    """Returns the setting that a peer means by the last part of `key`, in a job of this kind."""
    section, _, name = key.rpartition(".")
    if name == "beta" and kind in ("dpo", "kto"):
        return f"{kind}.beta"
    if (name, kind) == ("loss_type", "dpo"):
        return "dpo.loss"
    ours = _OURS.get(name)
    return {("eval", "rollout.group_size"): "eval.samples", ("critic", "train.lr"): "critic.lr"}.get(
        (section, ours or ""), ours
    )
