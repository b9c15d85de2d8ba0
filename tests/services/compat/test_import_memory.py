"""The importer leaves memory settings to the plan, unless the peer's command gives them."""

import pytest

from oarlock.compat import common, importing
from oarlock_protos.v1.orchestrator_pb2 import Device
from tests.services.compat.test_import import GRPO, SFT, TRL_GRPO, TRL_SFT, translate  # noqa: F401
from tests.support.tutorials import OPENRLHF_PPO

MEMORY = {
    *("learner.zero_stage", "learner.gradient_checkpointing", "learner.offload_optimizer", "reference.offload"),
    *("learner.micro_batch_tokens", "rollout.tensor_parallel_size", "rollout.memory_share"),
}
VERL_ROLLOUT = "actor_rollout_ref.rollout"


@pytest.mark.parametrize(
    ("command", "given"),
    [
        *((command, {}) for command in (SFT, f"{OPENRLHF_PPO} --reward_pretrain MODEL", GRPO, TRL_SFT, TRL_GRPO)),
        (
            f"{SFT} --zero_stage 2 --gradient_checkpointing",
            {"learner.zero_stage": 2, "learner.gradient_checkpointing": True},
        ),
        (f"{TRL_SFT} --no_gradient_checkpointing", {"learner.gradient_checkpointing": False}),
        (
            f"{GRPO} {VERL_ROLLOUT}.tensor_model_parallel_size=1 {VERL_ROLLOUT}.gpu_memory_utilization=0.5",
            {"rollout.tensor_parallel_size": 1, "rollout.memory_share": 0.5},
        ),
    ],
)
def test_only_the_memory_settings_in_the_command_are_set(translate, monkeypatch, command, given):  # noqa: F811
    monkeypatch.setattr(common.devices, "detect", lambda: [Device(kind="cuda", id=str(n)) for n in range(8)])
    settings = importing.settings_of(translate(command))
    assert {name: settings.value_of(name) for name in MEMORY - settings.unset} == given
