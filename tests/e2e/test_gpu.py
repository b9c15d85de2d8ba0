"""The paths that only a GPU takes."""

import pytest

from oarlock_common.process import devices
from tests.support.soundness import assert_records_sound

pytestmark = pytest.mark.gpu

GPUS = [device.id for device in devices.detect() if device.kind == "cuda"]
LARGE_UPDATES = ("train.lr=0.01", "train.eps=0.01", "train.steps=4", "checkpoint.every=2", "rollout.max_staleness=0")


@pytest.mark.parametrize(
    "gpus, settings",
    [
        pytest.param(1, [], id="fixed shares"),
        pytest.param(1, ["learner.dtype=fp32"], id="fixed shares in fp32"),
        pytest.param(1, ["rollout.take_turns=true"], id="taking turns"),
        pytest.param(1, ["rollout.take_turns=true", "lora.rank=8"], id="taking turns with an adapter"),
        pytest.param(2, ["learner.ranks=2", "learner.zero_stage=3", "rollout.take_turns=true"], id="two ranks"),
        pytest.param(2, ["rollout.shared_memory=false"], id="a GPU each"),
        pytest.param(2, ["rollout.weight_transfer=nccl"], id="NCCL"),
    ],
)
def test_the_sampler_follows_the_learner(real_job, tiny_model, gpus, settings):
    if len(GPUS) < gpus:
        pytest.skip(f"needs {gpus} GPU(s)")
    job = real_job(tiny_model())
    command = job.run(*LARGE_UPDATES, *settings, env=devices.visibility(GPUS[:gpus]))
    assert "vLLM on CUDA" in command.stderr and "DeepSpeed on CUDA" in command.stderr
    assert max(line["logprob_gap"] for line in job.metrics()) < (1e-3 if "learner.dtype=fp32" in settings else 0.05)
    assert_records_sound(job, 4)
