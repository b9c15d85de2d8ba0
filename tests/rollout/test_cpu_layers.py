"""The layers that replace vLLM's on a CPU, against their formulas. vLLM is imported in a process of its own."""

import platform
import subprocess
import sys

import pytest
import torch

from oarlock_common.process.environment import child_environment
from tests.support.processes import ROOT


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available() or platform.machine() != "x86_64", reason="needs vLLM for x86 CPUs")
def test_the_norm_is_unbiased_and_token_ranks_are_exact():
    command = [sys.executable, "-m", __name__]
    done = subprocess.run(command, cwd=ROOT, env=child_environment(), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def check_the_norm(dtype):
    from vllm.config import VllmConfig, set_current_vllm_config

    with set_current_vllm_config(VllmConfig()):
        norm = cpu_layers.KernelRmsNorm(576, eps=1e-5, dtype=dtype)
    x, residual = torch.randn(2, 64, 576).to(dtype)
    found = [norm.forward_cpu(x.clone()), norm.forward_cpu(x.clone(), residual.clone())[0]]
    for output, given in zip(found, (x.double(), x.double() + residual), strict=True):
        exact = given / (given.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        torch.testing.assert_close(output, exact.to(dtype))
        bias = output.double().abs().sum() / exact.abs().sum() - 1
        assert abs(bias) < 3e-4, (dtype, bias)  # Truncating to bf16 gives -3e-3.


def check_the_ranks():
    logprobs = torch.randn(45, 70_000).round(decimals=2)
    chosen = logprobs[:, 3:4]
    assert cpu_layers.sampler.batched_count_greater_than(logprobs, chosen).equal((logprobs >= chosen).sum(-1))


if __name__ == "__main__":
    from oarlock_rollout import cpu_layers

    torch.manual_seed(0)
    check_the_norm(torch.float32)
    check_the_norm(torch.bfloat16)
    check_the_ranks()
