"""Builds DeepSpeed's config from a job's settings."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from oarlock_common.config.learner_settings import LearnerSettings
from oarlock_common.errors import InputError
from oarlock_learner.distributed.metrics import from_all_ranks


def deepspeed_config(learner: LearnerSettings) -> dict[str, Any]:
    """Returns the DeepSpeed config of a trainable model. With `shard_within_node`, this is a collective."""
    zero: dict[str, Any] = {"stage": learner.stage, "reduce_bucket_size": 50_000_000}
    if learner.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu"}
    if learner.stage == 3 and learner.shard_within_node:
        zero["zero_hpz_partition_size"] = _ranks_of_a_node()
    config = learner.deepspeed | {
        "zero_optimization": zero | learner.deepspeed.get("zero_optimization", {}),
        # `backward` only accumulates and `step` always updates, whatever the number of micro-batches.
        "managed_gradient_accumulation": False,
        "gradient_accumulation_steps": 1,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,  # Set on the optimizer, for each step.
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler.
        "bf16": {"enabled": learner.dtype == "bf16"},
        "communication_data_type": "fp32",  # For the gradient reduction across ranks.
    }
    if learner.dtype == "bf16" and learner.stage > 0:  # For gradient accumulation. Stage 0 has no such setting.
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config


def frozen_config(learner: LearnerSettings, offload: bool) -> dict[str, Any]:
    """Returns the ZeRO-3 config of a model with no optimizer. With `offload`, its shards stay in host memory."""
    config = deepspeed_config(learner.model_copy(update={"offload_optimizer": False, "shard_within_node": False}))
    if offload:
        is_cuda = os.environ.get("DS_ACCELERATOR") == "cuda"
        config["zero_optimization"]["offload_param"] = {"device": "cpu", "pin_memory": is_cuda}
    return config


@contextlib.contextmanager
def options_checked() -> Iterator[None]:
    """Turns DeepSpeed's validation error for its config into an `InputError` that names the setting."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"]))
        raise InputError(
            f"learner.deepspeed: DeepSpeed refuses {name}={problem['input']!r}. {problem['msg']}."
        ) from None


def _ranks_of_a_node() -> int:
    """Returns the hpZ partition size: the ranks per node if there are several nodes of equal size, else 1 (off)."""
    sizes = from_all_ranks([int(os.environ.get("LOCAL_SIZE", 1))])
    return sizes[0] if len(set(sizes)) == 1 and sizes[0] < len(sizes) else 1
