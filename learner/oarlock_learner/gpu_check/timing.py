"""Times one GRPO step in the learner and in plain transformers, on the same model, batch and precision."""

import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock_common.config.settings import JobSettings
from oarlock_learner.batching.micro_batch import sequence
from oarlock_learner.engines.deepspeed_engine import DeepSpeedEngine
from oarlock_learner.gpu_check import plain
from oarlock_learner.gpu_check.catalogue import Bench, CheckSkipped, require
from oarlock_learner.gpu_check.inputs import PROBE_IDS, job_settings, model_folder, rl_batch
from oarlock_protos.v1.learner_pb2 import Example

_LEAST_GPU_BYTES = 38e9  # For plain transformers, which holds all of a pass's logits.
_LR = 1e-6


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int
    logprobs: Tensor  # For one fixed text, before any step.

    def in_words(self, tokens: int) -> str:
        memory = f", peak {self.peak_bytes / 1e9:.1f} GB" if self.peak_bytes else ""
        return f"{self.seconds:.2f} s ({tokens / self.seconds:,.0f} tokens a second{memory})"


def _faster_of_two(bench: Bench, take_step: Callable[[int], Any]) -> float:
    """Returns the time of the faster of two steps, after a warm-up step that compiles and plans for the same shapes."""
    seconds = []
    for number in (1, 2, 3):
        start = time.perf_counter()
        take_step(number)
        if bench.device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds[1:])


def _plain(bench: Bench, settings: JobSettings, examples: list[Example], text: list[int]) -> tuple[float, Tensor]:
    torch.backends.cuda.enable_cudnn_sdp(True)  # Restore torch's default, which the learner turns off.
    model = plain.load(Path(settings.model), bench.device, torch.bfloat16, settings)
    parameters = list(plain.trained(model).values())
    optimizer = torch.optim.AdamW(parameters, lr=_LR, fused=True)
    with torch.no_grad():
        logprobs = plain.logprobs(model, [sequence(text[:1], text[1:])])[0].cpu()

    def take_step(number: int) -> None:
        plain.backward(model, examples, settings)
        torch.nn.utils.clip_grad_norm_(parameters, settings.train.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()

    return _faster_of_two(bench, take_step), logprobs


def _learner(bench: Bench, settings: JobSettings, examples: list[Example], text: list[int]) -> tuple[float, Tensor]:
    engine = DeepSpeedEngine(settings, settings.model, PROBE_IDS)
    logprobs = torch.tensor(engine.logprobs(text))

    def take_step(number: int) -> None:
        require(engine.train(number, _LR, settings, examples)["updates"] == 1, "the gradient is not finite")

    return _faster_of_two(bench, take_step), logprobs


def _measured(side: Callable[..., tuple[float, Tensor]], bench: Bench, *arguments: Any) -> Timing:
    if bench.device != "cuda":
        seconds, logprobs = side(bench, *arguments)
        return Timing(seconds, 0, logprobs)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    seconds, logprobs = side(bench, *arguments)
    return Timing(seconds, torch.cuda.max_memory_allocated() - before, logprobs)


def step(bench: Bench, shape: str, prompts: int, lora: dict[str, Any] | None = None) -> str:
    """Times a step in the learner and in plain transformers. Fails if their log-probabilities disagree, never on time.

    With a LoRA adapter, both sides use gradient checkpointing.
    """
    if not bench.small and torch.cuda.get_device_properties(0).total_memory < _LEAST_GPU_BYTES:
        raise CheckSkipped("it needs a GPU of 40 GB")
    sections = {"lora": lora, "learner": {"gradient_checkpointing": True}} if lora else {}
    settings = job_settings(model_folder(bench, shape), **sections)
    examples = rl_batch(bench, shape, prompts, samples=8, longest=1000, seed=0)
    text = [*examples[0].prompt_ids, *examples[0].completion_ids]
    theirs = _measured(_plain, bench, settings, examples, text)
    ours = _measured(_learner, bench, settings, examples, text)
    tokens = sum(len(example.completion_ids) for example in examples)
    gap = float((ours.logprobs - theirs.logprobs).abs().mean())
    return require(
        gap < 0.2,
        f"{tokens:,} completion tokens: the learner {ours.in_words(tokens)}, plain transformers "
        f"{theirs.in_words(tokens)}; {theirs.seconds / ours.seconds:.2f} times the speed; logprob gap {gap:.3f}",
    )
