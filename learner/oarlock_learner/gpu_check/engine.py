"""Checks the learner's real engine, through the calls that a job makes, against plain transformers in fp32."""

import collections
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import oarlock_learner
from oarlock_common.config.settings import JobSettings
from oarlock_learner.engines.deepspeed_engine import DeepSpeedEngine
from oarlock_learner.gpu_check import plain
from oarlock_learner.gpu_check.catalogue import SMALL_MODEL, Bench, CheckSkipped, require
from oarlock_learner.gpu_check.inputs import FEW_LAYERS, PROBE_IDS, job_settings, model_folder, rl_batch
from oarlock_learner.model.fused.compiled import relative_error
from oarlock_protos.v1.learner_pb2 import Example

Tensors = dict[str, Tensor]

# With an epsilon far above any gradient, Adam moves a weight by its mean gradient times lr / epsilon. So large a move
# can be read back from bf16 weights. It reveals the gradient as the optimizer got it, and the optimizer's state.
_EPSILON = 1e4
_MAGNIFICATION = 1e6
_BETA = 0.9


def _weights(engine: DeepSpeedEngine, device: str) -> Tensors:
    weights = {}
    for each in engine.snapshot():
        flat = torch.frombuffer(each.data, dtype=getattr(torch, each.spec.dtype))
        weights[each.spec.name] = flat.view(*each.spec.shape).to(device, torch.float32, copy=True)
    return weights


def _plain_mean_gradient(
    bench: Bench, settings: JobSettings, dtype: torch.dtype, steps: Sequence[tuple[Tensors, list[Example]]]
) -> tuple[Tensors, float]:
    """Returns Adam's bias-corrected mean of two steps' gradients, each at its weights, and the second step's KL."""
    model = plain.load(Path(settings.model), bench.device, dtype, settings)
    reference = plain.load(Path(settings.model), bench.device, dtype)
    parameters = plain.trained(model)
    mean = {name: torch.zeros_like(each, dtype=torch.float32) for name, each in parameters.items()}
    for (weights, examples), share in zip(steps, (_BETA, 1), strict=True):
        for name, parameter in parameters.items():
            parameter.data.copy_(weights[name])
        model.zero_grad()
        kl = plain.backward(model, examples, settings, reference)
        for name, parameter in parameters.items():
            assert parameter.grad is not None
            mean[name].add_(parameter.grad, alpha=share / (1 + _BETA))
    return mean, float(kl)


def _norm(tensors: Tensors) -> float:
    return float(torch.stack([each.norm() for each in tensors.values()]).norm())


def updates(bench: Bench, shape: str, restart: bool = False, **sections: dict[str, Any]) -> str:
    """Checks the gradients of two GRPO steps with a KL term: an ordinary one, then one whose update reveals both."""
    folder = model_folder(bench, shape, FEW_LAYERS)
    train = {"betas": (_BETA, 0.999), "weight_decay": 0, "max_grad_norm": 0}
    settings = job_settings(folder, kl={"coef": 0.1}, train=train, **sections)
    settings = settings.replace("learner", micro_batch_tokens=128 if bench.small else 2048)
    batches = [rl_batch(bench, shape, prompts=3, samples=4, longest=300, seed=seed) for seed in (1, 2)]

    engine = DeepSpeedEngine(settings, str(folder), PROBE_IDS)
    first = _weights(engine, bench.device)
    engine.train(1, 3e-3 if settings.lora or bench.small else 2e-4, settings, batches[0])
    second = _weights(engine, bench.device)
    if restart:
        engine.save(bench.scratch / "checkpoint")
        engine = DeepSpeedEngine(settings, str(folder), PROBE_IDS)
        engine.restore(bench.scratch / "checkpoint")
        shutil.rmtree(bench.scratch / "checkpoint")
    metrics = engine.train(2, _EPSILON * _MAGNIFICATION, settings.replace("train", eps=_EPSILON), batches[1])
    found = {name: (second[name] - each) / _MAGNIFICATION for name, each in _weights(engine, bench.device).items()}

    steps = list(zip((first, second), batches, strict=True))
    exact, kl = _plain_mean_gradient(bench, settings, torch.float32, steps)
    in_bf16 = settings.learner.dtype == "bf16"
    rounded = _plain_mean_gradient(bench, settings, torch.bfloat16, steps)[0] if in_bf16 else exact
    errors = {name: relative_error(found[name], exact[name]) for name in exact}
    # A tensor's error may be twice that of plain transformers in the same precision, plus a margin.
    limits = {name: 2 * relative_error(rounded[name], exact[name]) + (0.01 if in_bf16 else 0.001) for name in exact}
    worst = max(exact, key=lambda name: errors[name] / limits[name])
    ratio = _norm(found) / _norm(exact)
    holds = all(errors[name] < limits[name] for name in exact) and abs(ratio - 1) < 0.02
    return require(
        holds and abs(metrics["kl"] - kl) < 0.05 * kl + 0.001,
        f"gradient's norm {ratio:.4f} of the plain one; worst tensor {worst} off by {errors[worst]:.2%} (limit "
        f"{limits[worst]:.2%}); KL {metrics['kl']:.4f} against {kl:.4f}; {engine.policy.attention} attention",
    )


def long_sum(bench: Bench, stage: int) -> str:
    """Checks gradient accumulation over many micro-batches of one example. In bf16, the sum would stop growing."""
    folder = model_folder(bench, SMALL_MODEL, FEW_LAYERS)
    settings = job_settings(folder, learner={"zero_stage": stage, "micro_batch_tokens": 1})
    engine = DeepSpeedEngine(settings, str(folder), PROBE_IDS)
    (example,) = rl_batch(bench, SMALL_MODEL, prompts=1, samples=1, longest=200, seed=0)
    passes = 32 if bench.small else 512
    once = engine.train(1, 0, settings, [example])["grad_norm"]
    copies = [Example.FromString(example.SerializeToString()) for _ in range(passes)]
    ratio = engine.train(2, 0, settings, copies)["grad_norm"] / once
    return require(abs(ratio - 1) < 0.01, f"gradient's norm over {passes} passes {ratio:.4f} of that over one")


def no_device_syncs(bench: Bench) -> str:
    """Checks that no host-device sync happens from an update's first pass to its last.

    CUDA's sync debug mode reports each one. Syncs inside DeepSpeed are listed, but allowed.
    """
    folder = model_folder(bench, SMALL_MODEL, FEW_LAYERS)
    settings = job_settings(folder, loss={"policy": "gspo", "importance": "sequence"})
    engine = DeepSpeedEngine(settings, str(folder), PROBE_IDS)
    examples = rl_batch(bench, SMALL_MODEL, prompts=6, samples=4, longest=600, seed=0)
    engine.train(1, 0, settings, examples)  # Warm-up: the first step may compile.

    def after_setting(mode: str, method: str) -> Any:
        original = getattr(engine.trainer, method)

        def call(*arguments: Any, **options: Any) -> Any:
            if bench.device == "cuda":
                torch.cuda.set_sync_debug_mode(mode)
            return original(*arguments, **options)

        return mock.patch.object(engine.trainer, method, call)

    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        after_setting("warn", "forward"),
        after_setting("default", "update"),
    ):
        engine.train(2, 0, settings, examples)
    if bench.device != "cuda":
        raise CheckSkipped("a CPU is never waited for")
    waits = [each for each in caught if "called a synchronizing" in str(each.message)]
    places = collections.Counter(f"{'/'.join(Path(each.filename).parts[-2:])}:{each.lineno}" for each in waits)
    is_ours = (oarlock_learner.__name__ in each.filename or "transformers" in each.filename for each in waits)
    return require(not any(is_ours), "; ".join(f"{count} at {place}" for place, count in places.items()) or "none")
