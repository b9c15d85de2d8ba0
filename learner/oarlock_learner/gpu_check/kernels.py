"""Checks each of the learner's kernels in bf16 against its plain formula in fp32."""

import copy
import functools
import platform
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from oarlock_common.process.devices import installed_version
from oarlock_learner.batching.micro_batch import Node
from oarlock_learner.gpu_check.catalogue import Bench, CheckSkipped, require
from oarlock_learner.gpu_check.inputs import model_config
from oarlock_learner.model import attention
from oarlock_learner.model.attention_check import LAYOUTS, LIMITS, HeadShape, kernel_error
from oarlock_learner.model.fused import blocked_head
from oarlock_learner.model.fused import layers as fused_layers
from oarlock_learner.model.fused.compiled import relative_error
from oarlock_learner.model.fused.head import ChunkedHead

_LIMIT = 0.02  # On a whole tensor's relative error. A few roundings to bf16 come to about 0.005.
_LONG_LAYOUT = [Node(300), Node(700, (0,)), *(Node(length, (0, 1)) for length in (513, 64, 255)), Node(200, (0,))]


def machine(bench: Bench) -> str:
    packages = ("torch", "triton", "transformers", "peft", "deepspeed", "vllm")
    versions = ", ".join(f"{name} {version}" for name in packages if (version := installed_version(name)))
    name = "A CPU"
    if bench.device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        name = f"{gpu.name} with {gpu.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}"
    return f"{name}, Python {platform.python_version()}, {versions}"


def attention_kernels(bench: Bench, shape: str) -> str:
    """Checks the attention kernel that a job would get, and its fallback."""
    config = model_config(bench, shape)
    device = torch.device(bench.device)
    heads = HeadShape.of(config)
    chosen = attention.choose_kernel("auto", device, torch.bfloat16, config)
    if bench.device == "cuda" and chosen != "varlen":
        require(False, f"varlen is not used: {attention.kernel_problem('varlen', device, torch.bfloat16, heads)}")
    layouts = LAYOUTS if bench.small else (*LAYOUTS, _LONG_LAYOUT)
    trials = [
        (chosen, attention.KERNELS[chosen], torch.bfloat16),
        ("SDPA by node", attention.sdpa_by_node, torch.bfloat16),
        ("SDPA by node in fp32", attention.sdpa_by_node, torch.float32),
    ]
    errors = {name: (kernel_error(kernel, device, dtype, heads, layouts), dtype) for name, kernel, dtype in trials}
    measured = ", ".join(f"{name} {error:.2%}" for name, (error, _) in errors.items())
    return require(
        all(error < LIMITS[dtype] for error, dtype in errors.values()), f"worst position's error: {measured}"
    )


def _results(function: Callable[[Tensor], Tensor], x: Tensor, parameters: Iterable[Tensor]) -> list[Tensor]:
    """Returns the output, and the gradients of the input and the parameters under a fixed random weighting."""
    x = x.detach().requires_grad_()
    output = function(x).float()
    weighting = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(x.device)
    return [output.detach(), *torch.autograd.grad(output, [x, *parameters], weighting)]


def _compared(found: list[Tensor], expected: list[Tensor]) -> str:
    errors = [relative_error(*pair) for pair in zip(found, expected, strict=True)]
    measured = f"error of the output {errors[0]:.2%}, of the gradients {', '.join(f'{e:.2%}' for e in errors[1:])}"
    return require(all(error < _LIMIT for error in errors), measured)


def head(bench: Bench, shape: str) -> str:
    """Checks the chunked LM head's log-probabilities, entropies and gradients, over several chunks."""
    config = model_config(bench, shape)
    tokens = 100 if bench.small else 2500
    torch.manual_seed(0)
    with torch.device(bench.device):
        ours = ChunkedHead(nn.Linear(config.hidden_size, config.vocab_size, bias=False, dtype=torch.bfloat16), config)
        hidden = torch.randn(tokens, config.hidden_size, dtype=torch.bfloat16) * 2
        targets = torch.randint(config.vocab_size, (tokens,))
    ours.chunk_tokens = 30  # Applies only on a CPU. A GPU has a separate chunk size.
    weight = ours.weight.detach().float().requires_grad_()

    def plain(x: Tensor) -> Tensor:
        log_p = (x @ weight.T / 0.8).log_softmax(-1)
        return torch.stack([log_p.gather(-1, targets[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)])

    found = _results(lambda x: torch.stack(ours(x, targets, 0.8, True)[:2]), hidden, [ours.weight])
    return _compared(found, _results(plain, hidden.float(), [weight]))


def layers(bench: Bench, shape: str) -> str:
    config = model_config(bench, shape)
    config.mlp_bias = False
    torch.manual_seed(0)
    with torch.device(bench.device):
        ours: Any = nn.Sequential(LlamaRMSNorm(config.hidden_size), LlamaMLP(config)).to(torch.bfloat16)
        x = torch.randn(1, 50 if bench.small else 1000, config.hidden_size, dtype=torch.bfloat16) * 3 + 1
    nn.init.uniform_(ours[0].weight, 0.5, 3)
    plain = copy.deepcopy(ours).float()
    fused_layers.fuse_layers(ours)
    require(all(isinstance(layer.forward, functools.partial) for layer in ours), "the layers were not replaced")
    return _compared(_results(ours, x, ours.parameters()), _results(plain, x.float(), plain.parameters()))


def compiled_kernels(bench: Bench) -> str:
    if bench.device != "cuda":
        raise CheckSkipped("a CPU uses none")
    like = torch.empty(0, 4096, dtype=torch.bfloat16, device=bench.device)
    functions = [blocked_head.softmax_statistics[False], blocked_head.logit_gradient[False]]
    functions += [fused_layers.gated, fused_layers.gated_gradients]
    problems = {each.problems[like.device, like.dtype] for each in functions if not each.prepare(like)}
    return require(not problems, "; ".join(sorted(problems)) or "the head's softmax and the gate, forward and backward")
