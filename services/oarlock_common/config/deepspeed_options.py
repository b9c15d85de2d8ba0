"""Which entries of DeepSpeed's config `learner.deepspeed` may hold."""

from typing import Any

_ZERO = "zero_optimization"
# These change speed, memory or logging, and neither the gradient nor whether a checkpoint loads.
_ALLOWED = (
    *(f"{_ZERO}.{name}" for name in ("reduce_bucket_size", "allgather_bucket_size", "overlap_comm", "reduce_scatter")),
    *(f"{_ZERO}.{name}" for name in ("contiguous_gradients", "sub_group_size", "leaf_module")),
    *(f"{_ZERO}.stage3_{name}" for name in ("prefetch_bucket_size", "max_live_parameters", "max_reuse_distance")),
    *(f"{_ZERO}.stage3_{name}_threshold" for name in ("param_persistence", "model_persistence", "module_granularity")),
    *("wall_clock_breakdown", "memory_breakdown", "steps_per_print", "dump_state", "comms_logger"),
)
_OWN_SETTINGS = {
    f"{_ZERO}.stage": "learner.zero_stage",
    f"{_ZERO}.offload_optimizer": "learner.offload_optimizer",
    f"{_ZERO}.zero_hpz_partition_size": "learner.shard_within_node",
    "bf16": "learner.dtype",
    "fp16": "learner.dtype",
    "optimizer": "train.lr, train.betas, train.eps and train.weight_decay",
    "scheduler": "train.schedule",
    "gradient_clipping": "train.max_grad_norm",
    "train_batch_size": "train.batch_size",
    "gradient_accumulation_steps": "train.mini_batch_size",
    "train_micro_batch_size_per_gpu": "learner.micro_batch_tokens",
    "activation_checkpointing": "learner.gradient_checkpointing",
}
_ROUNDING = ("data_types", "communication_data_type", "torch_autocast", f"{_ZERO}.zero_quantized")


def check_deepspeed_options(options: dict[str, Any]) -> None:
    """Raises ValueError, naming the first entry that would break a guarantee or is not known to keep them."""
    zero = options.get(_ZERO, {})
    if not isinstance(zero, dict):
        raise ValueError(f"has {_ZERO}: {zero!r}, which should be a section, such as {{overlap_comm: true}}")
    for name in [*(key for key in options if key != _ZERO), *(f"{_ZERO}.{key}" for key in zero)]:
        if name in _OWN_SETTINGS:
            raise ValueError(f"may not set {name}, which Oarlock sets. Use {_OWN_SETTINGS[name]}")
        if name.startswith(_ROUNDING):
            raise ValueError(f"may not set {name}: the gradient would depend on how a step is divided (G9). Remove it")
        if name not in _ALLOWED:
            raise ValueError(
                f"may not set {name}, which is not known to leave the gradient and the checkpoints as they are. "
                f"It may set {', '.join(_ALLOWED)}"
            )
        if name in options and name.startswith(_ZERO):
            raise ValueError(f"has the key {name!r}. Write `{name.partition('.')[2]}:` indented under `{_ZERO}:`")
